"""A stopped command gets SIGTERM and a grace, in every sandbox, and what it wrote comes back."""

import contextlib
import sys
import threading

import pytest

from matchyard.client import Command
from matchyard.client.blobs import Blobs
from matchyard.client.command import Upload
from matchyard.client.connection import Remote
from matchyard.common.errors import BadRequest, Code
from matchyard.protos import bots_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from matchyard.worker.devices.attached import AttachedDevices
from matchyard.worker.execution.selection import Executors
from matchyard.worker.inputs.disk_budget import DiskBudget
from matchyard.worker.outputs.live_logs import LiveLogs
from matchyard.worker.runner import Runner
from matchyard.worker.session.health import Health
from matchyard.worker.session.held_lease import HeldLease
from matchyard.worker.settings import Settings
from matchyard.worker.system.work_folder import WorkDir
from tests.harness import wait_until
from tests.worker.rig import busybox_image, busybox_root, need_bwrap, sleepers, unique_sleep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

APPLETS = ("sh", "sleep", "setsid", "head")
# It takes a while over its last words, so that a SIGKILL straight after the SIGTERM would lose them.
LAST_WORDS = "trap 'sleep 0.2; echo dump; echo report > o; exit 0' TERM; sleep {} & wait"


class Slot:
    """A bot's runner without its session, so that a test chooses the moment of a stop and sees the report."""

    def __init__(self, yard, folder, mode, grace):
        self.connection, self.folder, self.needs = yard.client.connection, folder, []
        image, options = busybox_image(folder / "image", *APPLETS), {"sandbox": mode}
        if mode not in ("none", "wrapper"):
            need_bwrap()
        if mode == "image":
            options, self.needs = {"image_folders": {"i": image}}, [("container-image", "i")]
        elif mode == "wrapper":
            options = {"sandbox": "none", "image_wrappers": {"i": "env -C {workdir}"}}
            self.needs = [("container-image", "i")]
        settings = Settings(remote=Remote(yard.farm.address), id="b", work_dir=folder / "work", grace=grace, **options)
        self.work_dir = WorkDir(settings.work_dir)
        devices = AttachedDevices(settings, 0, lambda: None)
        budget = DiskBudget(settings.storage_bytes_max)
        self.executors = Executors(settings, self.work_dir, budget, lambda: None)
        live_logs, health = LiveLogs(self.connection), Health(settings, threading.Event(), lambda: None)
        self.runner = Runner(
            settings, self.work_dir, budget, self.connection, self.executors, devices, live_logs, health, lambda: None
        )

    def stop(self, script, needs=()):
        """Stops `script` once it has started its `sleep {}`. Returns the exit code, stdout and the file `o`."""
        seconds, upload, lease = unique_sleep(), Upload(self.connection), bots_pb2.Lease(id="1")
        arguments = ["sh", "-c", script.format(seconds)]
        command = Command(arguments, inputs=self.folder / "image", outputs=["o"], needs=[*self.needs, *needs])
        lease.payload.Pack(upload.add(command).to_proto())
        upload.send()
        task = HeldLease(lease, "", "")
        threading.Thread(target=self.runner.run, args=[task], daemon=True).start()
        wait_until(lambda: sleepers(seconds) or task.report, "the command to start")
        task.stop("the test says so")
        report = wait_until(lambda: task.report, "the report", 30)
        assert (report.status.code, report.status.message) == (Code.UNAVAILABLE, "the test says so")
        assert not sleepers(seconds)
        result, blobs = re_pb.ActionResult(), Blobs(self.connection)
        assert report.result.Unpack(result)
        digests = [result.stdout_digest, *(file.digest for file in result.output_files)]
        return result.exit_code, *(blobs.read(Digest.from_proto(digest)) for digest in digests)

    def close(self):
        self.executors.close()
        self.work_dir.close()


@pytest.fixture(params=["none", "bwrap", "rootfs", "image", "wrapper"])
def slot(request, yard, tmp_path):
    """Given a grace, makes a slot in each sandbox in turn."""
    with contextlib.ExitStack() as stack:
        yield lambda grace: stack.enter_context(contextlib.closing(Slot(yard, tmp_path, request.param, grace)))


def test_what_a_stopped_command_writes_comes_back_but_never_as_a_success(slot):
    slot = slot(grace=600)
    last_words = (143, b"dump\n", b"report\n")
    assert slot.stop(LAST_WORDS) == last_words
    # The shell above it dies at once, or it has a process group of its own.
    assert slot.stop(f'sh -c "{LAST_WORDS}"; true') == last_words
    assert slot.stop(f'setsid sh -c "{LAST_WORDS}" & wait') == last_words
    # More than a pipe holds.
    assert slot.stop("trap 'head -c 300000 /dev/zero; exit 7' TERM; sleep {} & wait") == (7, bytes(300_000))


def test_a_command_that_ignores_sigterm_is_killed_after_the_grace(slot):
    assert slot(grace=0.2).stop("trap '' TERM; echo so far > o; sleep {}; true") == (137, b"", b"so far\n")


@pytest.mark.parametrize("mode", ["none", "bwrap"])
def test_a_child_in_another_process_group_gets_sigterm_while_its_parent_waits(yard, tmp_path, mode):
    with contextlib.closing(Slot(yard, tmp_path, mode, grace=8)) as slot:
        assert slot.stop(f'trap : TERM; setsid sh -c "{LAST_WORDS}" & wait; wait')[1:] == (b"dump\n", b"report\n")


def test_a_jobs_own_grace_comes_before_the_bots(yard):
    bot = yard.start_bot("--grace", "10m")
    flags = ["--timeout", "2s", "--grace", "0.1s", "-p", "id", bot.id]
    done = yard.farm.cli("execute", "command", *flags, "--", "sh", "-c", "trap '' TERM; sleep 300; true", check=False)
    assert done.returncode == 124


@pytest.mark.parametrize("command", [["job", "submit"], ["fleet", "run", "--no-wait"]])
def test_a_cancelled_job_uses_its_grace_on_a_bot_that_would_give_none(yard, tmp_path, command):
    bot, seconds = yard.start_bot("--grace", "0s"), unique_sleep()
    (script := tmp_path / "script").write_text(f"#!/bin/sh\n{LAST_WORDS.format(seconds)}")
    script.chmod(0o755)
    job = int(yard.farm.cli(*command, "--grace", "10m", "--bot", bot.id, script).stdout)
    wait_until(lambda: sleepers(seconds), "the job to start")
    yard.client.jobs.cancel(job)
    assert yard.client.jobs.output(job)[0] == b"dump\n"


def test_a_grace_is_a_need_only_when_it_is_given(yard):
    def digest(**options):
        return Upload(yard.client.connection).add(Command(["true"], **options))

    assert digest(grace=2.5) == digest(needs={"termination-grace-period": "2.5"}) != digest()
    assert digest(grace=0, needs={"termination-grace-period": "9"}) == digest(needs={"termination-grace-period": "0"})
    with pytest.raises(BadRequest, match="a grace is from 0"):
        digest(grace=-1)


@pytest.mark.parametrize("sandbox", ["none", "rootfs"])
def test_a_command_that_exits_with_0_after_its_timeout_has_still_timed_out(yard, sandbox):
    need_bwrap()
    yard.start_bot("--sandbox", sandbox, "--grace", "10m")
    done = yard.run(LAST_WORDS.format(300), busybox_root(*APPLETS), timeout=2, output_paths=["o"])
    assert (done.code, done.result.exit_code) == (Code.DEADLINE_EXCEEDED, 143)
    assert (done.stdout, done.files) == ("dump\n", {"o": b"report\n"})

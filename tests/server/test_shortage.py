"""A finished command's result waits for room on the server, and its command is not run again."""

import contextlib
import os

import pytest

from matchyard.client import Client, Command
from matchyard.client.blobs import Blobs
from matchyard.client.connection import Remote
from matchyard.common.errors import Code, Exhausted
from matchyard.common.limits import MIB
from matchyard.protos import bots_pb2, dialect
from matchyard.scheduler.engine.bots.reports import RESENDS_MAX
from matchyard.storage.digests import Digest
from tests.access.secured import new_token
from tests.cutting_proxy import CuttingProxy
from tests.harness import wait_until
from tests.server.wire import Wire, completed, response
from tests.small_disk import SmallDisk

STORE = ("--max-storage", "4MiB")
EACH_RELEASE = pytest.mark.parametrize("bot_env", ["today", "released"], indirect=True)


@pytest.fixture
def bot_env(request):
    return request.getfixturevalue("released") if request.param == "released" else None


class Jobs:
    """Submits jobs that count their runs, and that go on only after `release`."""

    def __init__(self, farm):
        self.farm, self._runs, self._go = farm, farm.folder / "runs", farm.folder / "go"
        self._runs.touch()

    def start(self, *server_flags, bot_env=None, server_env=None):
        self.farm.start_server(*server_flags, env=server_env)
        self.bot = self.farm.start_bot("bot", env=bot_env)
        self.client = Client(self.farm.address)
        self.api, self.blobs = self.client.jobs, Blobs(self.client.connection)

    def submit(self, script, **options):
        script = f"echo >> {self._runs}; until [ -e {self._go} ]; do sleep 0.02; done; {script}"
        return self.api.submit(Command(["sh", "-c", script], **options))

    def release(self):
        self._go.touch()

    @property
    def runs(self):
        return len(self._runs.read_text())

    def upload(self, size):
        data = os.urandom(size)
        self.blobs.upload({Digest.of(data): data})

    def pin_most_of_the_store(self):
        (inputs := self.farm.folder / "inputs").mkdir()
        (inputs / "large").write_bytes(os.urandom(3500_000))
        return self.api.submit(Command(["true"], inputs=inputs, needs={"os": "plan9"}))

    def output_sizes(self, job_id):
        [folder] = self.api.download(job_id, self.farm.folder / f"out-{job_id}")
        return [path.stat().st_size for path in sorted(folder.iterdir())]


@pytest.fixture
def jobs(farm):
    yield (jobs := Jobs(farm))
    if hasattr(jobs, "client"):
        jobs.client.close()


def make(*sizes):
    return "mkdir o; " + "; ".join(f"head -c {size} /dev/urandom > o/{n}" for n, size in enumerate(sizes))


@EACH_RELEASE
def test_results_wait_while_the_servers_disk_is_full(jobs, bot_env):
    with SmallDisk(jobs.farm.folder / "server") as disk:
        jobs.start(bot_env=bot_env)
        sizes = [2 * MIB, 10, 200_000, 10]
        ids = [jobs.submit(make(size), outputs=["o"]) for size in sizes]
        wait_until(lambda: jobs.runs == 2)
        disk.fill()
        jobs.release()
        wait_until(lambda: "the server's disk is full" in jobs.api.why(ids[0]).summary, "the reason")
        wait_until(lambda: "trying again" in jobs.bot.log, "a report to be refused")
        disk.free()
        assert {job.state.name for job in jobs.api.wait_many(ids, 60)} == {"COMPLETED"}
        assert [jobs.output_sizes(job_id) for job_id in ids] == [[size] for size in sizes]
        assert jobs.runs == 4


def test_a_kept_result_says_what_it_waits_for_and_can_be_cancelled(jobs):
    jobs.start()
    with SmallDisk(jobs.farm.server.data_dir / "blobs" / "incoming", 4 * MIB) as disk:
        disk.fill()
        jobs.release()
        job_id = jobs.submit(f"echo made; {make(2 * MIB)}", outputs=["o"])
        reason = "its command has ended, and the bot keeps the result: the server's disk is full"
        wait_until(lambda: reason in jobs.api.why(job_id).summary, "the reason")
        jobs.api.cancel(job_id)
        assert jobs.api.output(job_id) == (b"made\n", b"")


def test_a_cancellation_interrupts_an_upload_that_has_stalled(jobs):
    jobs.start()
    jobs.bot.stop()
    with CuttingProxy(jobs.farm.address) as proxy:
        jobs.farm.start_bot("other", "--remote-cas", proxy.address)
        proxy.swallow_replies_after = b"ByteStream/Write"
        jobs.release()
        job_id = jobs.submit(make(50 * MIB), outputs=["o"])
        wait_until(lambda: proxy.swallow_replies_after is None, "the upload to start")
        jobs.api.cancel(job_id)
        # The upload would not end by itself before a ping has gone unanswered for 10 s.
        wait_until(lambda: not jobs.api._records([job_id])[0].stopping, "the slot to be free", 8)
        assert jobs.api.outputs(job_id) == ()


@EACH_RELEASE
def test_results_may_pass_the_limit_that_queued_inputs_fill_but_other_uploads_may_not(jobs, bot_env):
    jobs.start(*STORE, bot_env=bot_env)
    jobs.pin_most_of_the_store()
    job_id = jobs.submit(make(1500_000, 700_000, 700_000), outputs=["o"])
    wait_until(lambda: jobs.runs)
    # A client can read the id of a live lease, but not the name of its session.
    lease_id = jobs.api._records([job_id])[0].attempts[0].lease_id
    posing = Blobs(jobs.client.connection, headers=((dialect.RESULT_HEADER, f"botSessions/1 {lease_id}".encode()),))
    data = os.urandom(MIB)
    for blobs in (jobs.blobs, posing):
        with pytest.raises(Exhausted, match="no room"):
            blobs.upload({Digest.of(data): data})
    jobs.release()
    assert jobs.api.wait(job_id, 60).state.name == "COMPLETED"
    for _ in range(3):
        jobs.upload(400_000)
    assert (jobs.output_sizes(job_id), jobs.runs) == ([1500_000, 700_000, 700_000], 1)


def test_under_auth_only_the_role_of_a_bot_earns_the_room_for_results(jobs):
    tokens = {role: new_token(jobs.farm, role, role) for role in ("client", "operator", "bot")}
    jobs.farm.start_server("--auth", *STORE)
    data = os.urandom(MIB)
    for role, token in tokens.items():
        with Client(Remote(jobs.farm.address, auth_token=token)) as client:
            if role == "client":
                jobs.api = client.jobs
                jobs.pin_most_of_the_store()
            blobs = Blobs(client.connection)
            with contextlib.nullcontext() if role == "bot" else pytest.raises(Exhausted, match="no room"):
                blobs.upload({Digest.of(data): data})
                assert blobs.read(Digest.of(data)) == data


@pytest.mark.slow
def test_results_wait_for_each_other_at_twice_the_limit(jobs):
    jobs.start(*STORE)
    jobs.pin_most_of_the_store()
    jobs.release()
    assert jobs.api.wait(jobs.submit(make(3 * MIB), outputs=["o"]), 60).state.name == "COMPLETED"
    second = jobs.submit(make(3 * MIB), outputs=["o"])
    wait_until(lambda: "the bot keeps the result: no room" in jobs.api.why(second).summary, "the reason")
    assert (jobs.api.wait(second, 60).state.name, jobs.runs) == ("COMPLETED", 2)
    files = jobs.farm.server.data_dir / "blobs" / "files"
    assert sum(path.stat().st_size for path in files.rglob("*") if path.is_file()) <= 8 * MIB


def test_outputs_that_are_evicted_before_their_report_are_sent_again(jobs):
    jobs.start(*STORE)
    jobs.bot.stop()
    with CuttingProxy(jobs.farm.address) as proxy:
        bot = jobs.farm.start_bot("other", "--remote", proxy.address, "--remote-cas", jobs.farm.address)
        job_id = jobs.submit(f"echo printed; {make(MIB, 10)}", outputs=["o"])
        wait_until(lambda: jobs.runs)
        proxy.cut()
        jobs.release()
        wait_until(lambda: any((bot.work_dir / "cache").iterdir()), "the upload to end")
        for _ in range(5):
            jobs.upload(MIB)
        proxy.is_refusing = False
        assert jobs.api.wait(job_id, 60).state.name == "COMPLETED"
        assert "sent again" in bot.log
        wait_until(lambda: not any(path.is_file() for path in (bot.work_dir / "run").iterdir()), "the outputs to go")
    assert (jobs.output_sizes(job_id), jobs.api.output(job_id)[0], jobs.runs) == ([MIB, 10], b"printed\n", 1)


@pytest.mark.parametrize("released_side", [None, "bot_env", "server_env"])
def test_an_output_that_can_never_fit_fails_its_job_once(jobs, request, released_side):
    jobs.start(*STORE, **({released_side: request.getfixturevalue("released")} if released_side else {}))
    jobs.release()
    job = jobs.api.wait(jobs.submit(f"echo printed; {make(5 * MIB)}", outputs=["o"]), 60)
    assert (job.state.name, jobs.runs) == ("FAILED", 1)
    assert "larger than the whole store" in jobs.api.why(job.id).summary
    # The first release keeps no log of a job that its bot has failed.
    assert released_side or jobs.api.output(job.id)[0] == b"printed\n"


def test_outputs_that_fit_only_one_by_one_or_pass_the_whole_disk_fail_their_job_once(jobs):
    with SmallDisk(jobs.farm.folder / "server", 8 * MIB):
        jobs.start("--max-storage", "20MiB")
        jobs.release()
        for sizes, cause in [([7 * MIB] * 3, "whole store"), ([9 * MIB], "server's whole disk")]:
            job = jobs.api.wait(jobs.submit(make(*sizes), outputs=["o"]), 60)
            assert (job.state.name, len(job.attempts)) == ("FAILED", 1)
            assert f"larger than the {cause}" in jobs.api.why(job.id).summary


def test_a_job_that_timed_out_stays_a_timeout_with_its_log_cut(jobs):
    jobs.start(*STORE)
    jobs.release()
    job = jobs.api.wait(jobs.submit("echo first; head -c 9000000 /dev/zero; echo last; sleep 60", timeout=1), 60)
    assert (job.reason.name, jobs.runs) == ("TIMEOUT", 1)
    head, _, tail = jobs.api.output(job.id)[0].partition(b" are left out here\n")
    assert (head[:6], tail[-5:], len(tail)) == (b"first\n", b"last\n", MIB // 2)


def test_a_result_that_the_store_cannot_hold_ends_its_job_whatever_the_bot(farm):
    farm.start_server(*STORE)
    absent, huge = Digest.of(b"absent").to_proto(), {"hash": "a" * 64, "size_bytes": 5 * MIB}
    with Wire(farm.address) as wire:
        bot = wire.bot()
        for code, digest, ending in [(Code.DEADLINE_EXCEEDED, absent, None), (0, huge, Code.FAILED_PRECONDITION)]:
            stream, name = wire.start()
            bot.run(code=code, stdout_digest=digest)
            assert (response(stream).status.code, len(wire.job(name).attempts)) == (ending or code, 1)
        bot, (stream, _) = wire.bot(configs={dialect.KEEPS_RESULTS: "true"}), wire.start()
        report = completed(bot.take(), stdout_digest=absent)
        for _ in range(RESENDS_MAX):
            assert [lease.state for lease in bot.update([report])] == [bots_pb2.ACTIVE]
        assert bot.update([report]) == []
        assert "cannot hold all of the outputs" in response(stream).status.message

"""A bot's life beside a real server: starting, stopping, outages and lost leases."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from matchyard.client import Command
from matchyard.client.blobs import Blobs
from matchyard.common.errors import BadRequest, Code
from matchyard.protos import bots_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.storage.digests import Digest
from matchyard.worker.session.held_lease import HeldLease
from tests.harness import MATCHYARD, free_port, wait_until
from tests.worker.rig import Yard, need_bwrap, sleepers, unique_sleep


def submit(yard, script, **options):
    return yard.client.jobs.submit(Command(["sh", "-c", script]), **{"bots": yard.bot.id} | options)


def sleeping_job(yard, then="true", **options):
    seconds = unique_sleep()
    job = submit(yard, f"setsid sleep {seconds}; {then}", **options)
    return job, wait_until(lambda: sleepers(seconds), "the job to start")[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_what_a_bot_detects_and_what_replaces_it(yard):
    plain = yard.client.fleet.get(yard.start_bot().id)
    assert plain.properties["os"] == ({"darwin": "macos"}.get(sys.platform, sys.platform),)
    assert plain.properties["isa"]
    assert plain.resources["resources:cpu"].total >= 1
    assert plain.resources["resources:memory"].total > 2**27
    told = yard.start_bot("-w", "OSFamily", "windows", "-w", "isa", "a", "-w", "isa", "b", "-w", "resources:cpu", "99")
    bot = yard.client.fleet.get(told.id)
    assert (bot.properties["os"], bot.properties["isa"]) == (("windows",), ("a", "b"))
    assert bot.resources["resources:cpu"].total == 99


def test_dummies(yard):
    real = yard.start_bot()
    dummies = yard.client.request_dummies(20, needs=[("id", real.id)], wait=True)
    assert {(dummy.bot, dummy.error) for dummy in dummies} == {(real.id, "")}
    yard.start_bot("--dummy")
    done = yard.run("exit 1")
    assert (done.code, done.result.exit_code) == (Code.OK, 0)


def test_a_lease_may_carry_the_actions_digest(yard):
    """As older servers send it."""
    blobs, action = Blobs(yard.client.connection), re_pb.Action(salt=b"x")
    blobs.upload({(digest := Digest.of(action.SerializeToString())): action.SerializeToString()})
    lease = bots_pb2.Lease(id="1")
    for payload in (action, digest.to_proto()):
        lease.payload.Pack(payload)
        assert HeldLease(lease, "", "").read_action(blobs) == action
    lease.payload.Pack(re_pb.Command())
    with pytest.raises(BadRequest):
        HeldLease(lease, "", "").read_action(blobs)


def test_a_submitted_job_sees_its_ids_and_its_output_is_live(yard):
    yard.start_bot()
    seconds = unique_sleep()
    job = submit(yard, f"echo $MATCHYARD_JOB_ID $MATCHYARD_BOT_ID; sleep {seconds}; echo end")
    chunks = yard.client.jobs.logs(job, follow=True)
    assert next(chunks).data == f"{job} {yard.bot.id}\n".encode()
    wait_until(lambda: sleepers(seconds))[0].kill()
    assert b"".join(chunk.data for chunk in chunks if chunk.stream == "stdout") == b"end\n"


def test_a_cancelled_job_is_killed_before_its_slot_is_used_again(yard):
    yard.start_bot("--slots", "1")
    job, sleeper = sleeping_job(yard)
    following = submit(yard, f"! kill -0 {sleeper.pid}")
    yard.client.jobs.cancel(job)
    assert yard.client.jobs.wait(following, 20).exit_code == 0


def test_a_busy_bot_takes_new_work_at_once(yard):
    yard.start_bot("--update-period", "1h")
    sleeping_job(yard)
    for _ in range(3):
        assert yard.client.jobs.wait(submit(yard, "true"), 8).exit_code == 0


def test_sigterm_lets_a_running_job_finish(yard):
    bot = yard.start_bot()
    job, sleeper = sleeping_job(yard)
    bot.popen.terminate()
    wait_until(lambda: yard.client.fleet.get(bot.id).state == "draining")
    later = submit(yard, "true")
    sleeper.kill()
    assert bot.popen.wait(20) == 0
    assert yard.client.jobs.get(job).exit_code == 0
    assert not yard.client.jobs.get(later).attempts


@pytest.mark.parametrize(("flags", "signals"), [(["--stop-timeout", "0.1"], 1), ([], 2)])
def test_a_job_that_outlasts_the_stop_goes_back_to_the_queue(yard, flags, signals):
    bot = yard.start_bot(*flags)
    job, sleeper = sleeping_job(yard)
    for _ in range(signals):
        bot.popen.terminate()
        wait_until(lambda: "stopping" in bot.log)
    assert bot.popen.wait(20) == 0
    assert is_gone(sleeper)
    waiting = yard.client.jobs.get(job)
    assert waiting.state == "PENDING"
    assert "the bot is stopping" in waiting.attempts[0].cause


@pytest.mark.parametrize("launcher_too", [False, True])
def test_nothing_of_a_killed_bot_runs_once_it_is_back(yard, launcher_too):
    bot = yard.start_bot()
    _, sleeper = sleeping_job(yard, max_attempts=1)
    if launcher_too:
        (launcher,) = psutil.Process(bot.pid).children()
        os.kill(bot.pid, signal.SIGSTOP)
        launcher.kill()
    bot.kill()
    if not launcher_too:
        wait_until(lambda: is_gone(sleeper), "the launcher to end the command")
    bot.start()
    wait_until(lambda: bot.log.count("registered") == 2)
    assert is_gone(sleeper)
    wait_until(lambda: not list((bot.work_dir / "run").iterdir()), "the old job folders to go")


def job_that_ignores_sigterm(yard):
    seconds = unique_sleep()
    command = Command(["sh", "-c", f"trap '' TERM; sleep {seconds}; true"], grace=600)
    job = yard.client.jobs.submit(command, bots=yard.bot.id, max_attempts=1)
    return job, wait_until(lambda: sleepers(seconds), "the job to start")[0]


def test_a_restarted_bot_ends_the_grace_of_a_sandboxed_command_that_it_left(yard):
    need_bwrap()
    bot = yard.start_bot("--sandbox", "bwrap")
    _, sleeper = job_that_ignores_sigterm(yard)
    (launcher,) = psutil.Process(bot.pid).children()
    bot.restart()
    wait_until(lambda: bot.log.count("registered") == 2)
    assert is_gone(sleeper)
    wait_until(lambda: is_gone(launcher), "the old launcher to exit")


def test_a_command_that_kills_its_launcher_harms_no_other(yard):
    yard.start_bot("--slots", "1")
    seconds = unique_sleep()
    job = submit(yard, f"sleep {seconds} & kill -KILL $PPID; wait", max_attempts=1)
    assert yard.client.jobs.wait(job, 20).reason == "JobLaunchFailure"
    assert not sleepers(seconds)
    yard.run("true").ok()


def test_a_running_job_rides_out_a_restart_of_the_server(farm, tmp_path):
    server = farm.start_server()
    yard = Yard(farm)
    bot = yard.start_bot()
    job, sleeper = sleeping_job(yard, then="echo finished")
    server.kill()
    wait_until(lambda: "trying again" in bot.log)
    sleeper.kill()
    server.start()
    ended = yard.client.jobs.wait(job, 60)
    assert (ended.exit_code, len(ended.attempts)) == (0, 1)
    assert yard.client.jobs.output(job)[0] == b"finished\n"
    assert bot.log.count("registered") == 1
    server.kill()
    assert bot.stop() == 0
    yard.close()


def test_a_bot_that_was_given_up_for_dead_stops_its_work_and_returns(farm):
    farm.start_server("--bot-timeout", "1s")
    yard = Yard(farm)
    bot = yard.start_bot()
    job, sleeper = sleeping_job(yard, max_attempts=1)
    os.kill(bot.pid, signal.SIGSTOP)
    assert yard.client.jobs.wait(job, 30).reason == "BotLost"
    os.kill(bot.pid, signal.SIGCONT)
    wait_until(lambda: bot.log.count("registered") == 2)
    assert is_gone(sleeper)
    yard.run("true").ok()
    yard.close()


@pytest.mark.slow
def test_a_bot_that_lost_its_session_gives_a_job_no_more_than_its_own_grace(farm):
    farm.start_server("--bot-timeout", "3s")
    yard = Yard(farm)
    bot = yard.start_bot("--grace", "0.1s")
    job, sleeper = job_that_ignores_sigterm(yard)
    os.kill(bot.pid, signal.SIGSTOP)
    assert yard.client.jobs.wait(job, 30).reason == "BotLost"
    os.kill(bot.pid, signal.SIGCONT)
    wait_until(lambda: bot.log.count("registered") == 2)
    assert is_gone(sleeper)
    yard.close()


def test_a_bot_waits_for_its_server_and_stops_with_stdin(tmp_path):
    arguments = ["bot", "--remote", f"127.0.0.1:{free_port()}", "--work-dir", tmp_path, "--dummy", "--exit-with-stdin"]
    with subprocess.Popen([*MATCHYARD, *arguments], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as bot:
        assert any("cannot reach a server" in line for line in bot.stderr)
        bot.stdin.close()
        assert bot.wait(20) == 0


def test_blobs_may_be_at_another_address(yard):
    other = yard.farm.start_server(name="other")
    yard.start_bot("--remote-cas", other.address)
    done = yard.run("true")
    assert done.code == Code.FAILED_PRECONDITION
    assert "missing" in done.message
    yard.start_bot("--remote-cas", "grpc://" + yard.farm.address)
    assert yard.run("echo hi").ok().stdout == "hi\n"


def test_the_health_command_takes_a_bot_out_and_brings_it_back(yard, tmp_path):
    (sick := tmp_path / "sick").write_text("the fan has stopped")
    bot = yard.start_bot("--health-command", f"! cat {sick} 2>/dev/null", "--health-period", "50ms")
    assert "the fan has stopped" in yard.client.fleet.get(bot.id).reason
    job = submit(yard, "true")
    assert yard.client.jobs.get(job).state == "PENDING"
    sick.unlink()
    assert yard.client.jobs.wait(job, 20).exit_code == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "a", "model"], "not a list of properties"),
        (["--device", "a", "", "--device", "a", ""], "two devices"),
        (["--device-probe", "echo nonsense"], "not JSON"),
        (["--secret", "key", "absent"], "cannot read the secret key"),
        (["--image-wrapper", "x", "absent-program"], "not installed"),
        (["--cas-auth-token", "file"], "need --remote-cas"),
        (["-w", "resources:cpu", "many"], "not an amount"),
    ],
)
def test_a_mistake_gets_one_line(yard, tmp_path, flags, words):
    done = yard.farm.cli("bot", "--sandbox", "none", "--work-dir", tmp_path, *flags, check=False)
    assert done.returncode
    assert words in done.stderr.splitlines()[-1]

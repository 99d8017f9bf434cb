"""What a user gets of a command that was stopped, from a real server and bot."""

import os
import signal

import psutil
import pytest

from matchyard.client import Command
from tests.harness import wait_until
from tests.worker.rig import Yard, sleepers, unique_sleep


def trapping_job(yard, before_exit="true", **options):
    """A command that writes more on SIGTERM, and then claims success."""
    seconds = unique_sleep()
    trap = f"{before_exit}; echo last; echo trapped >out; exit 0"
    command = Command(["sh", "-c", f"trap '{trap}' TERM; echo first; sleep {seconds} & wait"], outputs=["out"])
    job = yard.client.jobs.submit(command, bots=yard.bot.id, **options)
    wait_until(lambda: sleepers(seconds), "the job to start")
    return job


def assert_all_is_kept(yard, job, folder):
    assert yard.client.jobs.output(job)[0] == b"first\nlast\n"
    assert [path.read_text() for path in yard.client.jobs.download(job, folder)] == ["trapped\n"]
    assert yard.client.jobs.get(job).exit_code is None


@pytest.mark.parametrize("command", [["logs"], ["logs", "--follow"], ["outputs", "--list"], ["outputs"]], ids=" ".join)
def test_straight_after_a_cancellation_one_gets_all_that_the_command_goes_on_to_write(yard, command):
    yard.start_bot("--grace", "60s")
    job = trapping_job(yard, "sleep 2")
    yard.client.jobs.cancel(job)
    printed = yard.farm.cli("job", *command, job).stdout
    assert printed == "first\nlast\n" if "logs" in command else "out" in printed
    assert yard.client.jobs.get(job).state == "CANCELLED"


def test_the_output_is_kept_if_the_server_is_killed_during_the_grace(farm, tmp_path):
    server = farm.start_server()
    yard = Yard(farm)
    yard.start_bot("--grace", "60s")
    job = trapping_job(yard, f"touch {tmp_path}/asked; until [ -e {tmp_path}/go ]; do sleep 0.1; done")
    yard.client.jobs.cancel(job)
    wait_until((tmp_path / "asked").exists)
    server.restart()
    (tmp_path / "go").touch()
    wait_until(lambda: yard.client.jobs.get(job).outputs)
    server.restart()
    assert_all_is_kept(yard, job, tmp_path / "outputs")
    assert yard.client.jobs.get(job).state == "CANCELLED"
    yard.close()


def test_a_bots_stop_leaves_the_whole_log_and_on_the_last_attempt_the_outputs(yard, tmp_path):
    bot = yard.start_bot("--stop-timeout", "0.1", "--grace", "60s")
    retried, last = trapping_job(yard), trapping_job(yard, max_attempts=1)
    assert bot.stop() == 0
    assert [yard.client.jobs.get(job).state for job in (retried, last)] == ["PENDING", "FAILED"]
    assert yard.client.jobs.output(retried)[0] == b"first\nlast\n"
    assert_all_is_kept(yard, last, tmp_path)


@pytest.mark.slow
def test_the_server_ends_a_job_whose_bot_fails_to(farm):
    farm.start_server("--bot-timeout", "3s")
    yard = Yard(farm)
    bot = yard.start_bot("--grace", "1s", "--slots", "1")
    # The launcher is the process that keeps the time.
    job = yard.client.jobs.submit(Command(["sh", "-c", "kill -STOP $PPID; exec sleep 100"], timeout=2))
    ended = yard.client.jobs.wait(job, 60)
    assert (ended.reason, len(ended.attempts)) == ("Timeout", 1)
    assert "its bot did not end it" in ended.message
    for launcher in psutil.Process(bot.pid).children():
        os.kill(launcher.pid, signal.SIGCONT)
    yard.run("true").ok()
    yard.close()


@pytest.mark.parametrize("old", ["server", "bot"])
def test_a_cancellation_works_when_one_side_is_the_released_one(farm, released, old):
    farm.start_server(env=released if old == "server" else None)
    yard = Yard(farm)
    bot = yard.start_bot("--slots", "1", env=released if old == "bot" else None)
    job = trapping_job(yard)
    yard.client.jobs.cancel(job)
    yard.run("true").ok()
    assert yard.client.jobs.get(job).state == "CANCELLED"
    assert "warning" not in bot.log
    yard.close()

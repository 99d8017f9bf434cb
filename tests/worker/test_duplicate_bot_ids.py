"""Real bots that share an id."""

import os
import shutil
import signal
import urllib.request

import pytest

from tests.harness import wait_until
from tests.worker.rig import Yard
from tests.worker.test_session import is_gone, sleeping_job


def assert_twin_is_refused(farm, first, *flags):
    clone = farm.folder / "clone"
    if not clone.exists():
        shutil.copytree(first.work_dir, clone)
    done = farm.cli("bot", "--id", first.id, "--work-dir", clone, "--sandbox", "none", *flags, check=False)
    assert done.returncode == 1
    assert f"another bot has the id '{first.id}', and it still answers: give each its own --id" in done.stderr


@pytest.mark.slow
def test_a_twin_is_refused_and_shown_also_after_a_restart_of_the_server(farm):
    server = farm.start_server(http=True)
    yard = Yard(farm)
    first = yard.start_bot()
    job, sleeper = sleeping_job(yard)
    assert yard.client.fleet.get(first.id).clashed_at is None
    assert_twin_is_refused(farm, first)
    assert yard.client.fleet.get(first.id).clashed_at
    server.restart()
    for view in (["list"], ["show", first.id], ["history", first.id]):
        assert "another bot with this id was refused" in farm.cli("fleet", *view).stdout
    for path in ("/fleet", f"/fleet/bot?id={first.id}"):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.http + path) as page:
            assert b"another bot with this id was refused" in page.read()
    assert_twin_is_refused(farm, first)
    sleeper.kill()
    assert len(yard.client.jobs.wait(job, 60).attempts) == 1
    assert yard.client.fleet.get(first.id).version.startswith("matchyard ")
    yard.close()


def test_a_twin_is_refused_through_another_replica(farm, postgres, s3):
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    farm.start_server(*flags, env=s3.env)
    follower = farm.start_server(*flags, env=s3.env, name="follower")
    yard = Yard(farm)
    assert_twin_is_refused(farm, yard.start_bot(), "--remote", follower.address)
    yard.close()


@pytest.mark.parametrize("server_too", [False, True])
def test_a_killed_bot_takes_its_id_back_without_waiting_to_be_given_up(farm, server_too):
    server = farm.start_server("--bot-timeout", "1h")
    bot = farm.start_bot("a")
    bot.kill()
    if server_too:
        server.restart()
    bot.start()
    wait_until(lambda: bot.log.count("registered") == 2)
    assert "clash" not in server.log


@pytest.mark.slow
def test_a_frozen_bot_is_replaced_and_exits_when_it_thaws(yard):
    first = yard.start_bot()
    _, sleeper = sleeping_job(yard, max_attempts=1)
    os.kill(first.pid, signal.SIGSTOP)
    yard.start_bot("--id", first.id)
    os.kill(first.pid, signal.SIGCONT)
    assert first.popen.wait(60) == 1
    assert f"another bot has taken the id '{first.id}'" in first.log
    assert is_gone(sleeper)


def test_a_successor_waits_until_a_stopping_bot_has_finished_its_job(yard):
    first = yard.start_bot("--stop-timeout", "1h")
    job, sleeper = sleeping_job(yard)
    first.popen.terminate()
    wait_until(lambda: yard.client.fleet.get(first.id).state == "draining")
    second = yard.farm.start_bot("successor", "--id", first.id, wait=False)
    wait_until(lambda: "finishing its jobs" in second.log)
    sleeper.kill()
    wait_until(lambda: "registered" in second.log)
    assert len(yard.client.jobs.wait(job, 60).attempts) == 1


def test_a_released_bot_is_replaced_at_once(yard, released):
    first = yard.start_bot(env=released)
    yard.start_bot("--id", first.id)
    assert first.popen.wait(60) == 1
    assert f"another bot has taken the id '{first.id}'" in first.log

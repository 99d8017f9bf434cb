"""A bot that lacks something of its own mends itself or turns unhealthy, and its jobs wait at no cost."""

import contextlib
import os
import random
import shutil
import subprocess
import time

import pytest

from matchyard.client import Command
from matchyard.common.limits import MIB
from tests.harness import lacking, program, wait_until
from tests.small_disk import SmallDisk
from tests.worker.rig import need_bwrap


@pytest.fixture
def disk(tmp_path):
    with SmallDisk(tmp_path / "disk", 16 * MIB, inodes=500) as disk:
        yield disk


def submit(yard, scripts, attempts=1, **options):
    commands = [Command(["sh", "-c", script], needs={"id": yard.bot.id}, **options) for script in scripts]
    return yard.client.jobs.submit_group(commands, max_attempts=attempts)


def assert_jobs_wait_out(yard, shortage, reason):
    """With one attempt each, the jobs can only succeed if the shortage has cost them none."""
    jobs = yard.client.jobs
    with shortage:
        ids = submit(yard, [f"echo {number}" for number in range(10)])
        wait_until(lambda: f"quarantined ({reason}" in jobs.why(ids[-1]).summary, "the bot to turn unhealthy")
    assert [job.state.name for job in jobs.wait_many(ids, 60)] == ["COMPLETED"] * 10
    assert [jobs.output(job)[0] for job in ids] == [b"%d\n" % number for number in range(10)]
    assert yard.bot.log.count("registered") == 1


@contextlib.contextmanager
def between(begin, end):
    begin()
    try:
        yield
    finally:
        end()


@pytest.mark.parametrize("lack", ["fill", "use_up_inodes"])
def test_jobs_wait_while_the_bots_disk_is_full(yard, disk, lack):
    yard.start_bot("--work-dir", disk.path / "work")
    assert_jobs_wait_out(yard, between(getattr(disk, lack), disk.free), "disk is full")


def test_jobs_wait_while_the_work_folder_is_read_only(yard):
    with SmallDisk(yard.start_bot().work_dir / "run") as disk:
        read_only = between(lambda: disk.set_read_only(True), lambda: disk.set_read_only(False))
        assert_jobs_wait_out(yard, read_only, "work folder is read-only")


@pytest.mark.parametrize(("limit", "reason"), [("nofile", "limit on open files"), ("nproc", "limit on processes")])
def test_jobs_wait_while_the_bot_is_at_a_limit(yard, limit, reason):
    if os.geteuid():
        lacking("starting a bot as another user takes root")
    # Root has no limit on processes. The capability lets the other user into the test's folders.
    as_user = [program("setpriv"), "--reuid=54321", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    bot = yard.start_bot("--sandbox", "none", "--slots", "2", prefix=as_user)

    def set_limit(value):
        subprocess.run([*as_user, program("prlimit"), f"--pid={bot.pid}", f"--{limit}={value}:"], check=True)

    assert_jobs_wait_out(yard, between(lambda: set_limit(1), lambda: set_limit(1000)), reason)


def test_jobs_wait_while_the_sandbox_is_broken(yard, tmp_path):
    need_bwrap()
    broken, bwrap = tmp_path / "broken", tmp_path / "bwrap"
    bwrap.write_text(f'#!/bin/sh\n[ -e {broken} ] && echo "no namespaces" >&2 && exit 1\nexec {program("bwrap")} "$@"')
    bwrap.chmod(0o755)
    yard.start_bot("--sandbox", "bwrap", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    reason = "self-test failed: the sandbox could not be set up: no namespaces"
    assert_jobs_wait_out(yard, between(broken.touch, broken.unlink), reason)


def test_a_bot_makes_and_locks_its_whole_work_folder_again(yard):
    bot = yard.start_bot()
    yard.run("cat a", {"a": "first"}).ok()
    shutil.rmtree(bot.work_dir)
    assert yard.client.jobs.wait(submit(yard, ["true"])[0], 30).state.name == "COMPLETED"
    second = yard.farm.cli("bot", "--id", "second", "--work-dir", bot.work_dir, check=False)
    assert "another bot is using" in second.stderr
    yard.run("cat b", {"b": "second"}).ok()
    assert any((bot.work_dir / "cache").iterdir())


def test_a_job_that_fills_the_disk_harms_neither_its_neighbour_nor_the_queue(yard, disk, tmp_path):
    yard.start_bot("--work-dir", disk.path / "work")
    jobs, started, full, go = yard.client.jobs, tmp_path / "started", tmp_path / "full", tmp_path / "go"
    until = "until [ -e {} ]; do sleep 0.02; done".format
    hog = f"{until(started)}; cat /dev/zero > big; touch {full}; {until(go)}"
    neighbour = f"echo before; touch {started}; {until(full)}; head -c 100000 /dev/zero; echo after >&2"
    ids = submit(yard, [hog, neighbour, *["true"] * 20])
    wait_until(lambda: "disk is full" in jobs.why(ids[-1]).summary, "the bot to turn unhealthy")
    assert jobs.output(ids[1]) == (b"before\n" + bytes(100_000), b"after\n")
    go.touch()
    assert {job.state.name for job in jobs.wait_many(ids, 60)} == {"COMPLETED"}


def test_a_command_that_prints_more_than_the_bot_holds_waits_for_room(yard, tmp_path):
    with SmallDisk(tmp_path / "disk", 160 * MIB) as disk:
        yard.start_bot("--work-dir", disk.path / "work")
        jobs, started, full, held = yard.client.jobs, tmp_path / "started", tmp_path / "full", tmp_path / "held"
        zeros = "head -c {}M /dev/zero".format
        script = f"{zeros(17)}; touch {started}; until [ -e {full} ]; do sleep 0.02; done; {zeros(16)}; touch {held}"
        [job] = submit(yard, [f"{script}; {zeros(20)}; echo end"])
        wait_until(started.exists)
        disk.fill()
        full.touch()
        wait_until(held.exists, "16 MiB to be held", seconds=20)
        time.sleep(0.5)  # Nothing is to happen, so there is only time to wait for.
        assert jobs.get(job).state.name == "RUNNING"
        disk.free()
        assert jobs.wait(job, 60).state.name == "COMPLETED"
        assert jobs.output(job)[0] == bytes(53 * MIB) + b"end\n"


def test_a_job_that_fills_the_disk_each_time_ends(yard, disk, tmp_path):
    yard.start_bot("--work-dir", disk.path / "work")
    (inputs := tmp_path / "inputs").mkdir()
    (inputs / "big").write_bytes(random.Random(1).randbytes(17 * MIB))
    for script in ("cat /dev/zero > big", "cat /dev/zero"):
        job = yard.client.jobs.wait(submit(yard, [script], 2)[0], 60)
        assert [attempt.cause for attempt in job.attempts] == ["the bot's disk is full"] * 2
    job = yard.client.jobs.wait(submit(yard, ["true"], inputs=inputs)[0], 60)
    assert [attempt.cause for attempt in job.attempts] == [
        "the bot's disk is full: the inputs (17 MiB) are larger than all of it"
    ]
    yard.run("true").ok()

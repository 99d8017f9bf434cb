"""A server whose clock jumps, or whose core has a bug. A `sitecustomize` module plants each in the server's process."""

import time

import grpc
import pytest

from matchyard.protos import fleet_pb2, jobs_pb2
from tests.harness import Farm, wait_until
from tests.server.wire import Code, Wire, active, completed, refusal

MONTH = 31 * 86400
AGAIN = "started again from the journal"

MOVABLE_CLOCK = """
import os, time
true_time = time.time
time.time = lambda: true_time() + float(os.readlink(os.environ["CLOCK_OFFSET"]))
from matchyard.scheduler.engine.state import clock
clock.JUMP_IGNORED_SECONDS = float(os.environ["JUMP_IGNORED"])
"""

# Each bug strikes after the core has made its change.
BUGS = """
from matchyard.scheduler.core.holds import HoldBook
from matchyard.scheduler.core.jobs import Jobs
from matchyard.scheduler.core.placement.placement import Placement
from matchyard.scheduler.core.sessions import Sessions

def plant(kind, name, strikes):
    method = getattr(kind, name)
    def buggy(self, subject, *rest):
        result = method(self, subject, *rest)
        assert not strikes(subject), "planted"
        return result
    setattr(kind, name, buggy)

plant(Jobs, "adopt", lambda job: job.group == "breaks on arrival")
plant(Placement, "start", lambda job: job.group == "breaks on starting")
plant(Jobs, "_end", lambda job: job.group == "breaks on ending")
plant(Sessions, "update", lambda bot: bot.id == "breaks")
plant(HoldBook, "reserve", lambda reservation: True)
"""


def planted(farm, source):
    (folder := farm.folder / "planted").mkdir()
    (folder / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": ":".join(filter(None, [str(folder), farm.env.get("PYTHONPATH")]))}


def patiently(call, *arguments, **fields):
    """Repeats the call while it is UNAVAILABLE, as clients and bots do."""

    def attempt():
        try:
            return [call(*arguments, **fields)]
        except grpc.RpcError as error:
            if error.code() != Code.UNAVAILABLE:
                raise

    return wait_until(attempt, "the server to answer")[0]


def submit(wire, needs=(), **spec):
    return patiently(wire.SubmitJobs, jobs=[{"action_digest": wire.action(needs, do_not_cache=True), **spec}]).ids[0]


def job(wire, job_id):
    return patiently(wire.GetJobs, ids=[job_id]).jobs[0]


class Timekeeper:
    """Has a server with an ended job, a running one, one with a deadline, and a reserved bot."""

    def __init__(self, farm, ignored_seconds):
        self._link = farm.folder / "offset"
        self.set(0)
        env = planted(farm, MOVABLE_CLOCK) | {"CLOCK_OFFSET": str(self._link), "JUMP_IGNORED": str(ignored_seconds)}
        self.server = farm.start_server("--job-retention", "600s", env=env)
        self.wire = wire = Wire(self.server.address)
        self.bot = wire.bot(configs={"capacity": "2"})
        submit(wire)
        self.bot.run()
        submit(wire)
        self.lease = self.bot.take()
        submit(wire, {"kind": "absent"}, start_within_seconds=3600)
        wire.Reserve(name="mine", bots=[self.bot.id], until=time.time() + 3600)

    def set(self, offset):
        (new := self._link.with_suffix(".new")).symlink_to(str(offset))
        new.replace(self._link)

    def jump(self, offset):
        before = self.server.log.count(AGAIN)
        self.set(offset)
        wait_until(lambda: self.server.log.count(AGAIN) > before, "the server to follow its clock")

    def end_a_job(self):
        job_id = submit(self.wire, {"kind": "absent"})
        self.wire.CancelJobs(filter={"ids": [job_id]})
        return job_id

    def check(self, offset, *ended):
        """Nothing has timed out or been trimmed, and what is in use has dates near the clock's."""
        wire, now = self.wire, pytest.approx(time.time() + offset, abs=60)
        assert [told.id for told in patiently(self.bot.update, [active(self.lease)], deadline=1)] == [self.lease.id]
        states = [job(wire, job_id).state for job_id in (1, 2, 3)]
        assert states == [jobs_pb2.COMPLETED, jobs_pb2.RUNNING, jobs_pb2.PENDING]
        assert job(wire, 1).ended_at == pytest.approx(time.time(), abs=60)
        assert (job(wire, 2).started_at, job(wire, 3).deadline_at - 3600) == (now, now)
        [bot] = wire.ListBots().bots
        assert (bot.state, bot.reserved_until - 3600) == (fleet_pb2.BUSY, now)
        for record in (job(wire, job_id) for job_id in (*ended, self.end_a_job())):
            assert (record.submitted_at, record.ended_at) == (now, now)


@pytest.mark.parametrize("offset", [MONTH, -MONTH])
def test_a_jump_that_is_soon_corrected_changes_nothing(farm, offset):
    keeper = Timekeeper(farm, ignored_seconds=300)
    with keeper.wire:
        keeper.set(offset)
        keeper.bot.update([active(keeper.lease)])
        time.sleep(0.5)  # Nothing is to happen, so there is only time to wait for.
        during = keeper.end_a_job()
        keeper.set(0)
        keeper.check(0, during)
        keeper.server.restart()
        keeper.check(0, during)


@pytest.mark.slow
def test_a_lasting_jump_is_followed_and_its_correction_puts_the_dates_right(farm):
    keeper = Timekeeper(farm, ignored_seconds=0.3)
    with keeper.wire:
        keeper.jump(MONTH)
        during = keeper.end_a_job()
        keeper.check(MONTH, during)
        keeper.jump(0)
        keeper.check(0, during)
        keeper.jump(-MONTH)
        keeper.check(-MONTH)
        keeper.jump(0)
        keeper.check(0)
        # This time the clock is corrected while the server is down.
        keeper.jump(MONTH)
        keeper.server.kill()
        keeper.set(0)
        keeper.server.start()
        keeper.check(0)


@pytest.mark.slow
def test_a_server_that_starts_with_a_wrong_clock_keeps_its_history_and_follows_the_correction_at_once(farm):
    keeper = Timekeeper(farm, ignored_seconds=300)
    with keeper.wire as wire:
        keeper.set(MONTH)
        keeper.server.restart()
        during = keeper.end_a_job()
        keeper.jump(0)
        now = pytest.approx(time.time(), abs=60)
        assert (job(wire, 1).ended_at, job(wire, 2).started_at, job(wire, during).ended_at) == (now, now, now)


@pytest.fixture
def buggy(tmp_path):
    """A wire to a server with bugs. A job runs throughout, and has to end well after one attempt."""
    farm = Farm(tmp_path)
    try:
        with Wire(farm.start_server(env=planted(farm, BUGS)).address) as wire:
            bot, running = wire.bot({"kind": "steady"}), submit(wire, {"kind": "steady"})
            lease = bot.take()
            yield wire
            patiently(bot.update, [completed(lease)])
            assert (job(wire, running).state, len(job(wire, running).attempts)) == (jobs_pb2.COMPLETED, 1)
            assert "AssertionError: planted" in farm.server.log and farm.server.is_serving()
    finally:
        farm.close()


def test_a_request_that_hits_a_bug_leaves_nothing_behind(buggy):
    [bot] = buggy.ListBots().bots
    assert "changed nothing" in refusal(Code.INTERNAL, buggy.Reserve, name="mine", bots=[bot.id], until=4e9)
    assert "nothing was queued" in refusal(Code.INTERNAL, submit, buggy, {"kind": "absent"}, group="breaks on arrival")
    assert len(buggy.ListJobs().jobs) == 1 and not buggy.ListBots().bots[0].reservation


@pytest.mark.slow
def test_a_job_that_always_hits_a_bug_fails_and_the_others_go_on(buggy):
    poison = submit(buggy, {"kind": "other"}, group="breaks on starting")
    dependent, next_in_line = submit(buggy, after=[poison]), submit(buggy, {"kind": "other"})
    patiently(patiently(buggy.bot, {"kind": "other"}, bot_id="other").run)
    assert job(buggy, next_in_line).state == jobs_pb2.COMPLETED
    assert (job(buggy, poison).state, len(job(buggy, poison).attempts)) == (jobs_pb2.FAILED, 0)
    assert "hit a bug several times" in job(buggy, poison).status.message
    assert job(buggy, dependent).reason == jobs_pb2.DependencyNeverSatisfied

    # Its deadline is due again as soon as the core has been rebuilt.
    timed = submit(buggy, {"kind": "absent"}, group="breaks on ending", start_within_seconds=0.3)
    wait_until(lambda: job(buggy, timed).state == jobs_pb2.FAILED)
    assert "hit a bug several times" in job(buggy, timed).status.message


@pytest.mark.slow
def test_a_bot_that_always_hits_a_bug_is_kept_out(buggy):
    wait_until(lambda: "kept out" in refusal(Code.UNAVAILABLE, buggy.bot, bot_id="breaks"))
    assert len(buggy.ListBots().bots) == 1

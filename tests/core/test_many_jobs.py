"""Work on many jobs goes in short turns of the event loop, and a kill between two turns leaves nothing half done."""

import asyncio
import gc
import sys
import weakref
from itertools import count
from types import SimpleNamespace

import pytest

from matchyard.common import garbage
from matchyard.common.errors import Exhausted
from matchyard.protos import jobs_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.core.model import Policy, Reason, State
from matchyard.scheduler.database import journal
from matchyard.scheduler.engine.state.pacing import PAUSE_SECONDS, TURN_SECONDS
from tests.core.rig import Rig, where
from tests.core.simulated_server import ANYONE, SimulatedServer

CALLS_PER_TURN = 2000


class SteppedServer(SimulatedServer):
    """Each call of a function takes time, so long loops pause. It counts the calls that each turn makes."""

    def __init__(self, **policy):
        self.longest_turn = self._calls_made = 0
        ignore = lambda _: None  # noqa: E731
        super().__init__(Policy(**policy), SimpleNamespace(note_jobs=ignore, note_endings=ignore), ignore)
        self.action = self.actions.add(re_pb.Action(do_not_cache=True)).to_proto()
        self.tables.read = self.tables.write = self._in_a_thread

    def _settle_fully(self, settle, now):
        return settle(now)

    async def _in_a_thread(self, work):
        before = self._calls_made
        try:
            return work(self.tables)
        finally:
            self._calls_made = before

    def _count(self, _frame, event, _):
        if event == "call":
            self._calls_made += 1
            self.now += TURN_SECONDS / CALLS_PER_TURN

    def turn(self):
        self._calls_made = 0
        sys.setprofile(self._count)
        try:
            self.run(PAUSE_SECONDS)
        finally:
            sys.setprofile(None)
        self.longest_turn = max(self.longest_turn, self._calls_made)
        self.tables.commit()

    def start(self, work):
        self._tasks[task := self.loop.create_task(work)] = None
        return task

    def finish(self, work):
        task = self.start(work)
        while not task.done():
            self.turn()
        return task.result()

    def submitting(self, number, request_id="", **fields):
        specs = [{"action_digest": self.action, "group": "g", **fields}] * number
        return self.engine.submissions.submit(jobs_pb2.SubmitJobsRequest(jobs=specs, request_id=request_id), ANYONE)

    def cancelling(self, **chosen):
        return self.engine.removal.cancel(jobs_pb2.JobFilter(**chosen), ANYONE)

    def endings(self, ids):
        return {(job.state, job.reason) for job in self.finish(self.state.find_jobs(ids)).values()}


@pytest.fixture
def new_server():
    servers = []
    yield lambda **policy: servers.append(SteppedServer(**policy)) or servers[-1]
    for server in servers:
        server.close()


def longest_turns(server, number):
    turns = {}

    def measure(name, work):
        server.longest_turn = 0
        result = server.finish(work)
        turns[name] = server.longest_turn
        return result

    async def watch(ids):
        return {job.id async for reply in server.engine.jobs.watch(ids, ANYONE) for job in reply.jobs}

    async def run_timers():
        while ids[-1] in server.core.jobs.live:
            await server.state.tick()

    ids = measure("submit", server.submitting(number))
    assert measure("cancel", server.cancelling(groups=["g"])) == ids
    assert measure("wait", watch(ids)) == set(ids)
    measure("retry", server.engine.submissions.retry(jobs_pb2.RetryJobsRequest(ids=ids), ANYONE))
    assert server.core.queue.size == number
    [first] = server.finish(server.submitting(1))
    server.finish(server.submitting(number, after_any=[first]))
    measure("release", server.cancelling(ids=[first]))
    assert server.core.queue.size == 2 * number
    [first] = server.finish(server.submitting(1))
    ids = server.finish(server.submitting(number, after=[first]))
    measure("fail", server.cancelling(ids=[first]))
    assert server.endings(ids) == {(State.FAILED, Reason.DependencyNeverSatisfied)}
    ids = server.finish(server.submitting(number, start_within_seconds=1))
    server.now += 2
    measure("deadline", run_timers())
    return turns


def test_no_turn_grows_with_the_number_of_jobs(new_server):
    few, many = longest_turns(new_server(), 600), longest_turns(new_server(), 1500)
    # All the work on one job takes over 50 calls.
    assert {name: calls for name in few if (calls := (many[name] - few[name]) / 900) > 5} == {}


def test_a_kill_leaves_all_of_a_submission_or_none_and_a_repeat_completes_it(new_server):
    outcomes = set()
    for turns in count(0, 5):
        server = new_server()
        task = server.start(server.submitting(300, "once"))
        for _ in range(turns):
            server.turn()
            assert len(server.core.jobs.live) in (0, 300)
        was_done = task.done()
        server.restart()
        kept = list(server.core.jobs.live)
        assert len(kept) in ((300,) if was_done else (0, 300))
        outcomes.add((len(kept), was_done))
        ids = server.finish(server.submitting(300, "once"))
        assert ids == (kept or ids) == list(server.core.jobs.live)
        assert server.core.queue.size == len(server.actions.pins) == 300
        if was_done:
            break
    assert outcomes == {(0, False), (300, False), (300, True)}


def test_a_refused_submission_leaves_nothing(new_server):
    server = new_server(jobs_max=1000)
    with pytest.raises(Exhausted):
        server.finish(server.submitting(1200))
    for _ in range(3):
        server.turn()
    assert not (server.actions.pins or server.core.jobs.live or server.endings(range(1, 1201)))


def test_dependents_that_a_kill_has_spared_fail_after_the_restart(new_server):
    server = new_server()
    [first] = server.finish(server.submitting(1))
    ids = server.finish(server.submitting(2000, after=[first]))
    server.start(server.cancelling(ids=[first]))
    assert server.endings([first]) == {(State.CANCELLED, Reason.NoReason)}
    assert len(server.core.jobs.live) > 100
    server.restart()
    assert server.endings(ids) == {(State.FAILED, Reason.DependencyNeverSatisfied)}


def test_a_group_that_a_kill_has_half_stopped_is_stopped_after_the_restart(new_server):
    server = new_server()
    spec = {"action_digest": server.action, "stop_after_failures": 1}
    request = jobs_pb2.SubmitJobsRequest(jobs=[spec, spec | {"after": [-1]}, *[spec] * 2000])
    first, second, *rest = server.finish(server.engine.submissions.submit(request, ANYONE))
    server.start(server.cancelling(ids=[first]))
    while second in server.core.jobs.live:
        server.turn()
    for _ in range(10):
        server.turn()
    assert len(server.core.jobs.live) > 100
    server.restart()
    assert server.endings(rest) == {(State.CANCELLED, Reason.NoReason)}


def test_jobs_that_end_before_a_large_submission_is_linked_still_count(rig):
    earlier, first = rig.submit(), rig.new()
    fillers = [rig.new() for _ in range(100)]
    needs_earlier, follower, any_way = (
        rig.new(after=(earlier.id,)),
        rig.new(follows=first.id),
        rig.new(after_any=(earlier.id,)),
    )
    rig.core.jobs.submit_many([first, *fillers, needs_earlier, follower, any_way], {})
    for job in (earlier, first, fillers[-1]):
        rig.core.jobs.cancel(job, "by the test", rig.now)
    rig.settle()
    assert needs_earlier.reason == follower.reason == Reason.DependencyNeverSatisfied
    assert any_way.shape and rig.core.queue.size == 100


def test_idle_bots_get_the_most_urgent_of_many_jobs_and_a_pair_stays_together(rig):
    rig.bot("b")
    first = rig.new(priority=-1)
    others = [rig.new(after_any=(first.id,), priority=-2) for _ in range(100)]
    jobs = [*(rig.new() for _ in range(100)), first, *others, second := rig.new(follows=first.id)]
    rig.core.jobs.submit_many(jobs, {})
    rig.settle()
    assert where(first) == "b"
    rig.finish(first)
    assert where(second) == "b"


def test_no_job_of_a_large_group_starts_while_the_group_is_being_stopped():
    rig = Rig()
    rig.bot("b")
    jobs = rig.submit_all([rig.new(batch_id=1, stop_after_failures=1, priority=-i) for i in range(200)])
    bystander = rig.submit()
    rig.finish(jobs[-1], exit_code=1)
    assert {(job.state, job.attempts) for job in jobs[:-1]} == {(State.CANCELLED, ())}
    assert where(bystander) == "b"


def test_the_survivors_of_a_slow_collection_are_left_out_of_later_ones_until_the_thaw():
    class Cycle:
        pass

    now = 0.0

    def clock():
        nonlocal now
        now += 1
        return now

    cycle = Cycle()
    cycle.itself, is_alive = cycle, weakref.ref(cycle)
    gc.callbacks.append(freezer := garbage.Freezer(clock))
    try:
        gc.collect()
        del cycle
        gc.collect()
        assert is_alive() and len(gc.get_objects()) < 100
        now += garbage.THAWED_EVERY_SECONDS
        gc.collect()
        assert not is_alive()
    finally:
        gc.callbacks.remove(freezer)
        gc.unfreeze()


def test_commits_go_on_while_many_jobs_are_being_indexed(new_server, monkeypatch):
    monkeypatch.setattr(journal, "FOLDED_BYTES_PER_STEP", 1000)
    server, indexed_at_reply = new_server(), []
    at_once = server.tables.write

    async def slowly(work):
        await asyncio.sleep(PAUSE_SECONDS * 2)
        return await at_once(work)

    async def submit_one():
        await server.submitting(1)
        indexed_at_reply.append(server.tables.execute("SELECT count(*) FROM jobs")[0][0])

    server.finish(server.submitting(2000))
    server.tables.write = slowly
    folding = server.start(server.state.catch_up())
    server.turn()
    server.finish(submit_one())
    assert 0 < indexed_at_reply[0] < 2000
    while not folding.done():
        server.turn()
    assert server.tables.execute("SELECT count(*) FROM jobs UNION ALL SELECT count(*) FROM journal") == [(2001,), (0,)]

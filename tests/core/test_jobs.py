"""Callers, dependencies, pairs, batches and limits."""

import pytest

from matchyard.common.errors import Code, Exhausted
from matchyard.scheduler.core.jobs import CALLERS_PER_JOB_MAX
from matchyard.scheduler.core.matching import fleet
from matchyard.scheduler.core.model import Availability, Caller, Hold, Outcome, Reason, State, UserLimits, find_caller
from matchyard.scheduler.core.waits import STALE_DEADLINES_KEPT
from tests.core.rig import Rig, offer, where


@pytest.mark.parametrize(
    ("report", "state", "reason"),
    [
        ({}, State.COMPLETED, Reason.NoReason),
        ({"exit_code": 3}, State.FAILED, Reason.NonZeroExitCode),
        ({"code": Code.DEADLINE_EXCEEDED}, State.FAILED, Reason.Timeout),
        ({"code": Code.FAILED_PRECONDITION}, State.FAILED, Reason.JobLaunchFailure),
        ({"code": Code.INVALID_ARGUMENT}, State.FAILED, Reason.JobLaunchFailure),
    ],
)
def test_endings_that_another_bot_would_repeat_are_not_retried(rig, report, state, reason):
    rig.bot("b")
    job = rig.submit()
    rig.finish(job, **report)
    assert (job.state, job.reason, len(job.attempts)) == (state, reason, 1)
    assert rig.effects.jobs == {job.id: job}


def test_a_cache_hit_is_only_recorded(rig):
    rig.bot("b")
    job = rig.submit(outcome=Outcome(exit_code=0, cached=True))
    assert (job.state, job.attempts, rig.effects.jobs) == (State.COMPLETED, (), {job.id: job})


def test_an_execute_that_nobody_watches_is_cancelled(rig):
    rig.bot("b")
    job = rig.execute()
    [caller] = job.callers
    for change, seconds in [(-1, 50), (1, 100), (-1, 50), (0, 59)]:
        rig.core.jobs.watchers.watch(job, caller, change, rig.now)
        rig.advance(seconds)
        assert job.state == State.RUNNING
    rig.advance(1)
    assert (job.state, job.outcome.message) == (State.CANCELLED, "nobody watched it for 1m")


def test_detached_and_deleted_operations_need_no_watcher(rig):
    rig.bot("b", slots=2)
    detached, deleted = (rig.submit(submitted=False, callers=(Caller("c", detached=flag),)) for flag in (True, False))
    rig.core.jobs.delete_caller(deleted, deleted.callers[0])
    rig.advance(200)
    assert (detached.state, deleted.state, find_caller(deleted.callers, "c")) == (State.RUNNING, State.RUNNING, None)


def test_a_merged_job_goes_on_until_its_last_caller_cancels(rig):
    jobs = rig.core.jobs
    job = rig.execute(merge_key="k")
    assert jobs.join("other", Caller("x"), 0, rig.now) is None
    assert jobs.join("k", Caller("second", watchers=1), 0, rig.now) is job
    jobs.cancel_caller(job, find_caller(job.callers, "first"), "bored", rig.now)
    assert (job.state, find_caller(job.callers, "first").cancelled) == (State.PENDING, "bored")
    jobs.cancel_caller(job, find_caller(job.callers, "second"), "bored too", rig.now)
    assert job.state == State.CANCELLED
    assert jobs.join("k", Caller("third"), 0, rig.now) is None


def test_a_merged_job_takes_its_most_urgent_callers_priority(rig):
    older, merged = rig.execute(), rig.execute(merge_key="k")
    for priority in (-1, 7):
        rig.core.jobs.join("k", Caller(str(priority), watchers=1), priority, rig.now)
    rig.bot("b")
    assert rig.run_in_turn([older, merged]) == [merged, older]


def test_callers_are_limited(rig):
    job = rig.execute(merge_key="k")
    joined = [rig.core.jobs.join("k", Caller(str(i)), 0, rig.now) for i in range(CALLERS_PER_JOB_MAX)]
    assert joined == [job] * (CALLERS_PER_JOB_MAX - 1) + [None]


def test_a_job_waits_for_all_its_dependencies(rig):
    rig.bot("b", slots=4)
    first, second = rig.submit(), rig.submit()
    job = rig.submit(after=(first.id,), after_any=(second.id,))
    assert (job.reason, rig.why(job)) == (Reason.Dependency, "it waits for job 1 to succeed, job 2 to end")
    rig.finish(second, 1)
    assert where(job) is None
    rig.finish(first)
    assert where(job) == "b"


@pytest.mark.parametrize("state", [State.FAILED, State.CANCELLED])
def test_a_failure_runs_down_a_long_chain(rig, state):
    rig.bot("b")
    jobs = [rig.new()]
    for _ in range(3000):
        jobs.append(rig.new(after=(jobs[-1].id,)))
    cleanup = rig.new(after_any=(jobs[-1].id,))
    rig.submit_all([*jobs, cleanup])
    rig.finish(jobs[0], 1) if state == State.FAILED else rig.cancel(jobs[0])
    assert {(job.state, job.reason) for job in jobs[1:]} == {(State.FAILED, Reason.DependencyNeverSatisfied)}
    assert jobs[1].outcome.message.endswith(f"job 1 ended {state.name}")
    assert where(cleanup) == "b"


def test_dependencies_that_ended_earlier(rig):
    rig.bot("b", slots=4)
    jobs = [rig.new(after=(100,)), rig.new(after_any=(200,)), rig.new(after=(100, 200))]
    rig.submit_all(jobs, {100: State.COMPLETED, 200: State.FAILED})
    assert [job.state for job in jobs] == [State.RUNNING, State.RUNNING, State.FAILED]


def pair(rig, needs="device:d:model=pixel"):
    first = rig.new(needs)
    return rig.submit_all([first, rig.new(needs, follows=first.id)])


@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_pair_runs_back_to_back_on_one_device_even_under_a_drain(rig, exit_code):
    bot = rig.bot("lab", devices={"p1": "model=pixel", "p2": "model=pixel"}, slots=2)
    other = rig.submit("device:d:model=pixel")
    first, second = pair(rig)
    rig.finish(other)
    urgent = rig.submit("device:d:id=p2", priority=-9)
    rig.hold(bot, Hold(Availability.DRAINING) if exit_code else None)
    rig.finish(first, exit_code)
    assert second.lease.devices == first.attempts[0].devices == {"d": "p2"}
    assert where(urgent) is None


@pytest.mark.parametrize("mishap", ["quarantine", "device gone", "cancelled", "never ran"])
def test_the_second_of_a_pair_runs_nowhere_else(rig, mishap):
    bot = rig.bot("lab", devices={"p1": "model=pixel"})
    first, second = pair(rig)
    rig.bot("spare", devices={"p1": "model=pixel"})
    if mishap == "quarantine":
        rig.hold(bot, Hold(Availability.QUARANTINED))
    if mishap == "device gone":
        rig.poll(bot, offer=offer(devices={"p2": "model=pixel"}))
    if mishap == "cancelled":
        rig.cancel(first)
    else:
        rig.finish(first, code=Code.FAILED_PRECONDITION if mishap == "never ran" else Code.OK)
    assert (second.reason, second.attempts) == (Reason.DependencyNeverSatisfied, ())


def test_the_second_of_a_pair_is_not_retried(rig):
    rig.bot("b")
    first, second = pair(rig, "")
    rig.finish(first)
    rig.finish(second, handed_back=True)
    assert (second.state, second.outcome.code) == (State.FAILED, Code.ABORTED)


def test_a_second_that_asks_for_more_than_the_first_had_fails(rig):
    rig.bot("b")
    first = rig.new()
    second = rig.new("resources:cpu=1 device:d:x=1", follows=first.id)
    rig.submit_all([first, second])
    rig.finish(first)
    assert second.reason == Reason.DependencyNeverSatisfied


def test_a_batch_stops_after_its_failures_but_lets_running_jobs_end(rig):
    rig.bot("b", slots=3)
    jobs = rig.submit_all([rig.new(batch_id=1, stop_after_failures=2) for _ in range(6)])
    rig.finish(jobs[0], 1)
    rig.finish(jobs[1], 1)
    assert [job.state.name for job in jobs[2:]] == ["RUNNING", "RUNNING", "CANCELLED", "CANCELLED"]
    assert jobs[5].outcome.message == "stopped after 2 failures in its group"
    rig.fail_launch(jobs[2])
    rig.finish(jobs[3])
    assert (jobs[2].state, jobs[3].state, rig.effects.batches) == (State.CANCELLED, State.COMPLETED, {1: None})


def test_a_full_queue_refuses_a_whole_request_but_not_a_cache_hit():
    rig = Rig(jobs_max=2)
    rig.submit()
    with pytest.raises(Exhausted, match="limit of 2 unfinished jobs"):
        rig.submit_all([rig.new(), rig.new()])
    rig.submit()
    assert rig.submit(outcome=Outcome(exit_code=0, cached=True)).state == State.COMPLETED
    assert len(rig.core.jobs.live) == 2


def test_a_users_queue_limit_counts_only_their_waiting_jobs():
    rig = Rig(default_user=UserLimits(queued=1))
    rig.bot("b")
    for user in ("ann", "ann", "bob"):
        rig.submit(user=user)
    with pytest.raises(Exhausted, match="ann may have at most 1 queued job"):
        rig.submit(user="ann")


def test_distinct_needs_are_limited(rig, monkeypatch):
    monkeypatch.setattr(fleet, "SHAPES_MAX", 2)
    for needs in ("k=1", "k=2", "k=1"):
        rig.submit(needs)
    with pytest.raises(Exhausted, match="2 distinct sets of needs"):
        rig.submit("k=3")


def test_ended_jobs_do_not_keep_their_deadline_timers(rig):
    rig.bot("b")
    waiting = rig.submit("os=absent", deadline=rig.now + 5)
    for _ in range(3 * STALE_DEADLINES_KEPT):
        rig.finish(rig.submit(deadline=rig.now + 1e6))
    assert rig.core._agenda.timers < STALE_DEADLINES_KEPT + 10
    rig.advance(5)
    assert waiting.end_reason == Reason.Deadline

"""A build tool's action starts only while somebody wants its result."""

from matchyard.scheduler.core.model import Caller, Reason, State, find_caller
from matchyard.scheduler.core.watchers import POLL_COUNTS_SECONDS
from tests.core.rig import where


def watch(rig, job, change, token="first"):
    rig.core.jobs.watchers.watch(job, find_caller(job.callers, token), change, rig.now)
    rig.settle()


def test_an_action_that_nobody_watches_does_not_start_and_is_cancelled_in_the_end(rig):
    job = rig.execute()
    watch(rig, job, -1)
    rig.bot("b")
    rig.advance(59)
    assert (job.state, job.reason, job.attempts) == (State.PENDING, Reason.WaitingForScheduling, ())
    assert rig.why(job).startswith("nobody is watching it")
    rig.advance(1)
    assert (job.state, job.attempts) == (State.CANCELLED, ())


def test_it_keeps_its_place_if_its_client_returns(rig):
    first, second, third = rig.execute(), rig.execute(), rig.execute()
    watch(rig, second, -1)
    rig.advance(30)
    watch(rig, second, 1)
    rig.bot("b")
    assert rig.run_in_turn([third, second, first]) == [first, second, third]


def test_it_starts_at_once_on_an_idle_bot_when_its_client_returns(rig):
    job = rig.execute()
    watch(rig, job, -1)
    rig.bot("b")
    watch(rig, job, 1)
    assert where(job) == "b"


def test_a_poll_counts_as_watching_for_a_while(rig):
    early, late = rig.execute(), rig.execute()
    for job in (early, late):
        watch(rig, job, -1)
        watch(rig, job, 0)
    rig.advance(POLL_COUNTS_SECONDS - 1)
    watch(rig, late, 0)
    rig.advance(POLL_COUNTS_SECONDS - 1)
    rig.bot("b", slots=2)
    assert (where(early), where(late)) == (None, "b")
    watch(rig, early, 0)
    assert where(early) == "b"


def test_a_poller_that_goes_away_stops_counting(rig):
    job = rig.execute()
    watch(rig, job, -1)
    for _ in range(5):
        watch(rig, job, 0)
        rig.advance(3)
    rig.advance(POLL_COUNTS_SECONDS)
    rig.bot("b")
    assert where(job) is None


def test_any_caller_that_has_not_cancelled_will_do(rig):
    job = rig.execute(merge_key="k")
    watch(rig, job, -1)
    rig.core.jobs.join("k", Caller("second", watchers=1), 0, rig.now)
    rig.settle()
    assert job.shape
    rig.core.jobs.cancel_caller(job, find_caller(job.callers, "second"), "bored", rig.now)
    rig.bot("b")
    assert where(job) is None
    rig.core.jobs.delete_caller(job, find_caller(job.callers, "first"))
    rig.settle()
    assert where(job) == "b"


def test_a_detached_action_starts_unwatched(rig):
    job = rig.submit(submitted=False, callers=(Caller("c", detached=True),))
    rig.bot("b")
    assert where(job) == "b"


def test_a_retry_waits_for_its_client_too(rig):
    rig.bot("b")
    job = rig.execute()
    watch(rig, job, -1)
    rig.fail_launch(job)
    rig.advance(2)
    assert (job.state, len(job.attempts)) == (State.PENDING, 1)
    watch(rig, job, 1)
    assert where(job) == "b"

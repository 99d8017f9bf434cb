"""Where a failed command runs again, and how many jobs of a throttled group run at once."""

from matchyard.scheduler.core.model import Availability, Hold, Reason, State
from tests.core.rig import Rig, where


def test_a_retry_waits_for_another_bot_until_none_is_in_service():
    rig = Rig()
    rig.bot("a")
    job = rig.submit(retries=1)
    other = rig.bot("b")
    rig.submit()
    rig.finish(job, 3)
    assert job.state == State.PENDING and "failed on a (exit code 3), and waits for retry 1 of 1" in rig.why(job)
    rig.hold(other, Hold(Availability.QUARANTINED))
    rig.advance(6)
    assert where(job) == "a"
    rig.finish(job, 4)
    assert (job.reason, job.outcome.exit_code) == (Reason.NonZeroExitCode, 4)


def test_a_job_that_has_failed_on_every_device_still_avoids_the_last():
    rig = Rig()
    rig.bot("a", devices={"one": "model=p", "two": "model=p"}, slots=2)
    job = rig.submit("device:d:model=p", retries=3)
    while job.lease:
        rig.finish(job, 1)
    assert [attempt.devices["d"] for attempt in job.attempts] == ["one", "two", "one", "two"]


def test_retries_and_attempts_are_counted_apart():
    rig = Rig()
    rig.bot("a")
    job = rig.submit(retries=1, attempts_max=2)
    rig.finish(job, 1)
    rig.bot("a")
    rig.finish(job)
    assert (job.state, len(job.attempts)) == (State.COMPLETED, 3)


def test_a_throttle_spans_submissions_and_needs_but_not_users_or_groups():
    rig = Rig()
    for name in "ab":
        rig.bot(name, f"rack={name}", slots=3)
    first, second, third = (rig.submit(f"rack={name}", group="g", max_running=2) for name in "aab")
    others = [rig.submit(group="h", max_running=2), rig.submit(group="g", max_running=2, user="bob")]
    assert [where(job) for job in (first, second, third)] == ["a", "a", None] and all(map(where, others))
    rig.finish(first)
    assert where(third) == "b"

"""A job that fails to launch pauses before its next attempt, for longer each time."""

from matchyard.common.errors import Code
from matchyard.scheduler.core.model import BotStatus, Reason, State
from tests.core.rig import where


def pause_after(rig, job, **ending):
    rig.finish(job, **ending)
    since = rig.now
    while not job.lease:
        rig.advance(1)
    return rig.now - since


def test_the_pause_doubles_up_to_a_minute(rig):
    rig.bot("b")
    job = rig.submit(attempts_max=20)
    assert [pause_after(rig, job, code=Code.INTERNAL) for _ in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]


def test_a_job_that_backs_off_says_why_and_lets_others_pass(rig):
    rig.bot("b")
    job, other, last = (rig.submit() for _ in range(3))
    rig.fail_launch(job)
    assert (job.reason, where(other)) == (Reason.WaitingForScheduling, "b")
    assert rig.why(job) == "it backs off for 1s after its last attempt, on b: disk on fire"
    rig.advance(1)
    assert rig.run_in_turn([job, other, last]) == [other, job, last]


def test_the_first_retry_is_at_once_on_another_bot_or_after_a_hand_back(rig):
    rig.bot("a")
    job = rig.submit()
    assert [pause_after(rig, job, code=Code.ABORTED, handed_back=True) for _ in range(3)] == [0, 2, 4]
    rig.finish(job)
    rig.bot("b")
    job = rig.submit()
    assert [pause_after(rig, job, code=Code.INTERNAL) for _ in range(2)] == [0, 2]


def test_a_bot_that_does_not_wait_for_room_is_given_time_to_find_some(rig):
    for name, configs, pauses in [("ours", "keeps-results=true", [1, 2]), ("other", "", [10, 20])]:
        rig.bot(name, configs=configs)
        job = rig.submit(bots=[name])
        assert [pause_after(rig, job, code=Code.RESOURCE_EXHAUSTED) for _ in range(2)] == pauses


def test_the_pause_ends_in_time_for_the_deadline(rig):
    rig.bot("b")
    job = rig.submit(deadline=rig.now + 4)
    assert pause_after(rig, job, code=Code.RESOURCE_EXHAUSTED) == 2


def test_a_job_can_be_cancelled_while_it_backs_off(rig):
    rig.bot("b")
    rig.fail_launch(job := rig.submit())
    rig.cancel(job)
    rig.advance(5)
    assert (job.state, len(job.attempts), rig.core.queue.size) == (State.CANCELLED, 1, 0)


def test_a_bot_that_has_found_its_own_fault_is_not_quarantined_for_it(rig):
    sick = rig.bot("sick", slots=6)
    jobs = [rig.submit() for _ in range(6)]
    rig.bot("good", slots=6)
    for job in jobs:
        rig.finish(job, code=Code.INTERNAL, status=BotStatus.UNHEALTHY)
    for job in jobs[:3]:
        rig.finish(job)
    rig.advance(1)
    rig.poll(sick, status=BotStatus.OK)
    for job in jobs[3:]:
        rig.finish(job)
    assert sick.in_service

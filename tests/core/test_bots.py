"""Sessions, leases, attempts, and what operators and the scheduler do about bots."""

import pytest

from matchyard.common.errors import Aborted, BadRequest, Code, Exhausted, NotFound, NotReady
from matchyard.protos import dialect
from matchyard.scheduler.core import sessions
from matchyard.scheduler.core.attempts.attempts import HAND_BACKS_MAX
from matchyard.scheduler.core.model import (
    Availability,
    BotStatus,
    Hold,
    LeaseState,
    Outcome,
    Reason,
    Report,
    Reservation,
    State,
)
from tests.core.rig import Rig, where


def test_a_new_job_wakes_a_waiting_bot_and_passes_over_one_between_updates(rig):
    away = rig.bot("away")
    rig.core.sessions.answer(away, rig.now)
    rig.bot("waiting")
    first = rig.submit()
    assert (where(first), list(rig.effects.woken)) == ("waiting", ["waiting"])
    second = rig.submit()
    assert where(second) is None
    rig.update(away)
    assert where(second) == "away"


def test_when_an_update_may_be_held(rig):
    plain, ours = rig.bot("plain"), rig.bot("ours", configs="hold-while-busy=true")
    may_hold = rig.core.sessions.may_hold
    assert may_hold(plain)
    assert not rig.update(plain)
    rig.submit_all([rig.new(), rig.new()])
    assert not may_hold(ours)
    rig.advance(1)
    assert (may_hold(plain), may_hold(ours)) == (False, True)
    assert rig.update(ours, status=BotStatus.UNHEALTHY)
    assert not may_hold(ours)


def test_a_silent_bots_jobs_go_back_and_its_late_report_changes_nothing(rig):
    bot = rig.bot("a")
    job, session = rig.submit(), bot.session
    late = Report(job.lease.id, LeaseState.COMPLETED, Outcome(exit_code=9))
    rig.bot("b")
    rig.silence(bot)
    rig.advance(29)
    assert where(job) == "a"
    rig.advance(1)
    assert (where(job), job.attempts[0].cause) == ("b", "the bot was silent for 30s")
    assert bot.availability[0] == Availability.DEAD
    with pytest.raises(BadRequest, match="create a new one"):
        rig.core.sessions.find(session)
    rig.update(rig.bot("a"), late)
    assert (job.state, rig.effects.jobs) == (State.RUNNING, {})


def test_our_bot_gets_a_few_seconds_more_to_return_while_it_has_a_job(rig):
    busy, job = rig.bot("busy", configs=f"{dialect.REVISION}=1"), rig.submit()
    idle = rig.bot("idle", configs=f"{dialect.REVISION}=1")
    rig.silence(busy)
    rig.silence(idle)
    rig.advance(34)
    assert (where(job), idle.session) == ("busy", "")
    rig.advance(1)
    assert not busy.session


def test_the_schedulers_own_pause_kills_no_bot(rig):
    bot = rig.bot("b")
    rig.silence(bot)
    rig.now += 500
    rig.core.forgive_silence(rig.now)
    rig.advance(29)
    assert bot.session
    rig.advance(1)
    assert not bot.session


def test_a_new_session_replaces_the_old_and_attempts_are_capped(rig):
    session = rig.bot("b").session
    job = rig.submit()
    for _ in range(3):
        rig.bot("b")
    assert (job.state, job.reason, job.outcome.code) == (State.FAILED, Reason.BotLost, Code.ABORTED)
    assert job.outcome.message == "gave up after 3 attempts; on b: the bot started again"
    assert len({attempt.lease_id for attempt in job.attempts}) == 3
    with pytest.raises(Aborted, match="another bot has registered as 'b'"):
        rig.core.sessions.find(session)


def test_a_jobs_own_cap_on_attempts(rig):
    rig.bot("b")
    job = rig.submit(attempts_max=1)
    rig.fail_launch(job)
    assert (job.reason, job.outcome.code) == (Reason.JobLaunchFailure, Code.INTERNAL)


def test_pending_may_go_straight_to_completed_and_a_repeat_changes_nothing(rig):
    bot = rig.bot("b")
    job, following = rig.submit(), rig.submit()
    lease_id = job.lease.id
    rig.update(bot, Report(lease_id, LeaseState.COMPLETED, Outcome(exit_code=0)))
    assert where(following) == "b"
    rig.update(bot, Report(lease_id, LeaseState.COMPLETED, Outcome(exit_code=1)))
    assert (job.state, rig.effects.jobs) == (State.COMPLETED, {})


def test_a_lost_reply_is_sent_again_and_a_dropped_lease_is_retried(rig):
    bot = rig.bot("b")
    job = rig.submit()
    lease = job.lease
    for _ in range(3):
        assert rig.core.sessions.answer(bot, rig.now) == [lease]
        rig.update(bot)
    rig.poll(bot)
    rig.update(bot)
    assert job.lease is lease
    rig.update(bot)
    assert [attempt.cause for attempt in job.attempts] == ["the bot dropped the lease", ""]


def test_a_slot_is_free_only_once_the_bot_confirms_the_cancellation(rig):
    bot = rig.bot("b")
    job, following = rig.submit(), rig.submit()
    lease = job.lease
    rig.poll(bot)
    rig.cancel(job)
    assert (job.state, lease.state, list(rig.effects.woken)) == (State.CANCELLED, LeaseState.CANCELLED, ["b"])
    rig.advance(100)
    assert where(following) is None
    rig.poll(bot, Report(lease.id, LeaseState.CANCELLED))
    assert (where(following), job.state) == ("b", State.CANCELLED)


def test_a_lease_that_the_bot_never_heard_of_needs_no_confirmation(rig):
    rig.bot("b")
    job, following = rig.submit(), rig.submit()
    rig.cancel(job)
    assert where(following) == "b"


def test_a_bot_that_runs_an_unknown_lease_gets_nothing_until_it_stops(rig):
    bot = rig.bot("b", slots=4)
    rig.update(bot, Report("ghost", LeaseState.ACTIVE))
    job = rig.submit()
    assert (where(job), bot.strays) == (None, ("ghost",))
    rig.update(bot, Report("ghost", LeaseState.CANCELLED))
    assert where(job) == "b"


def test_handing_back_costs_no_attempt(rig):
    bot = rig.bot("sick")
    job = rig.submit(attempts_max=1)
    rig.finish(job, code=Code.UNAVAILABLE, message="low disk", handed_back=True, status=BotStatus.UNHEALTHY)
    assert bot.availability[0] == Availability.QUARANTINED
    assert (job.state, job.attempts[0].cause) == (State.PENDING, "handed back: low disk")
    rig.poll(bot, status=BotStatus.OK)
    assert where(job) == "sick"


@pytest.mark.parametrize("code", [Code.OK, Code.UNAVAILABLE])
def test_handing_back_cannot_go_on_for_ever(rig, code):
    rig.bot("b")
    job = rig.submit()
    for _ in range(HAND_BACKS_MAX + 3):
        rig.finish(job, code=code, handed_back=True)
        rig.advance(60)
    assert (job.state, job.reason) == (State.FAILED, Reason.JobLaunchFailure)
    assert job.outcome.code != Code.OK


def test_a_long_wait_for_a_registry_costs_no_attempt(rig):
    rig.bot("b")
    job = rig.submit(attempts_max=1)
    for seconds in [660] * (HAND_BACKS_MAX + 3) + [60]:
        rig.advance(seconds)
        rig.finish(job, code=Code.ABORTED, handed_back=True)
    rig.advance(60)
    rig.finish(job)
    assert (job.state, job.attempts_counted) == (State.COMPLETED, 1)


def test_a_retry_waits_for_another_bot_while_there_is_one(rig):
    rig.bot("bad")
    job = rig.submit()
    good = rig.bot("good")
    rig.submit()
    rig.fail_launch(job)
    rig.advance(20)
    assert "1 fits but has already failed to launch it" in rig.why(job)
    rig.hold(good, Hold(Availability.DRAINING))
    rig.advance(5)
    assert where(job) == "bad"


def fail_then_succeed(rig, times):
    for _ in range(times):
        job = rig.submit()
        assert where(job) == "bad"
        rig.fail_launch(job)
        rig.finish(job)


def bad_and_good(rig):
    rig.bot("good", "rare=yes")
    return rig.bot("bad")


def test_a_bot_whose_jobs_then_run_elsewhere_is_quarantined(rig):
    bad = bad_and_good(rig)
    fail_then_succeed(rig, 3)
    state, reason = bad.availability
    assert state == Availability.QUARANTINED
    assert reason.endswith(
        "3 jobs in a row failed to launch here and then ran elsewhere; the last was job 3: disk on fire"
    )
    assert rig.effects.holds == {"bad": bad.holds}
    rig.hold(bad, None)
    fail_then_succeed(rig, 2)
    assert bad.in_service


def test_a_success_clears_a_bots_record(rig):
    bad = bad_and_good(rig)
    for _ in range(3):
        fail_then_succeed(rig, 2)
        rig.finish(rig.submit())
    assert bad.in_service


def test_automatic_quarantine_can_be_off():
    rig = Rig(quarantine_strikes=0)
    bad = bad_and_good(rig)
    fail_then_succeed(rig, 5)
    assert bad.in_service


def test_jobs_that_break_every_bot_fail_and_quarantine_none(rig):
    bots = [rig.bot(name) for name in "abc"]
    for _ in range(10):
        job = rig.submit()
        while job.lease:
            rig.fail_launch(job)
            rig.advance(2)
        assert (job.reason, {attempt.bot_id for attempt in job.attempts}) == (Reason.JobLaunchFailure, set("abc"))
    assert all(bot.in_service for bot in bots)


@pytest.mark.parametrize("kind", [Availability.DRAINING, Availability.QUARANTINED])
def test_a_hold_lets_work_end_starts_none_and_outlasts_the_bot(rig, kind):
    bot = rig.bot("b", slots=2)
    job = rig.submit()
    rig.hold(bot, Hold(kind, "new disk"))
    waiting = rig.submit()
    rig.finish(job)
    assert rig.why(waiting) == f"0 of 1 bot can start it: 1 fits but is {kind.name.lower()} (new disk)"
    rig.silence(bot)
    rig.advance(1000)
    bot = rig.bot("b")
    assert (bot.availability, where(waiting)) == ((kind, "new disk"), None)
    rig.hold(bot, None)
    assert (where(waiting), rig.effects.holds) == ("b", {"b": None})


@pytest.mark.parametrize("status", [status for status in BotStatus if status != BotStatus.OK])
def test_only_a_bot_that_is_ok_gets_work(rig, status):
    bot = rig.bot("b")
    rig.poll(bot, status=status)
    job = rig.submit()
    assert where(job) is None
    rig.poll(bot, status=BotStatus.OK)
    assert where(job) == "b"


def test_holding_what_does_not_exist(rig):
    rig.bot("b")
    with pytest.raises(NotFound, match="no bot 'c'"):
        rig.core.holds.set("c", "", Hold(Availability.DRAINING), "olga", rig.now)
    with pytest.raises(NotFound, match="no device 'p'"):
        rig.core.holds.set("b", "p", Hold(Availability.DRAINING), "olga", rig.now)


def test_a_reservation_keeps_bots_for_its_own_jobs_until_its_end(rig):
    rig.bot("a", slots=2)
    rig.bot("b")
    rig.core.holds.reserve(Reservation("demo", rig.now + 100), ["a"], "olga", rig.now)
    inside, outside, waiting = rig.submit(reservation="demo"), rig.submit(), rig.submit()
    assert [where(job) for job in (inside, outside, waiting)] == ["a", "b", None]
    assert "1 fits but is reserved for 'demo'" in rig.why(waiting)
    rig.advance(99)
    assert where(waiting) is None
    rig.advance(1)
    assert where(waiting) == "a"


def test_reserving_is_all_or_none_and_can_be_extended_or_ended(rig):
    holds = rig.core.holds
    for name in "ab":
        rig.bot(name)
    holds.reserve(Reservation("one", rig.now + 10), ["a"], "olga", rig.now)
    with pytest.raises(NotReady, match="already reserved for 'one'"):
        holds.reserve(Reservation("two", rig.now + 10), ["b", "a"], "olga", rig.now)
    with pytest.raises(BadRequest, match="already passed"):
        holds.reserve(Reservation("two", rig.now), ["b"], "olga", rig.now)
    holds.reserve(Reservation("one", rig.now + 50), ["a"], "olga", rig.now)
    rig.advance(20)
    assert (holds.reserved("one"), holds.reserved("two")) == (["a"], [])
    holds.release("one", [], "olga", rig.now)
    with pytest.raises(NotFound, match="no reservation 'one'"):
        holds.release("one", [], "olga", rig.now)


def test_bots_are_limited(rig, monkeypatch):
    monkeypatch.setattr(sessions, "BOTS_MAX", 1)
    rig.bot("a")
    rig.bot("a")
    with pytest.raises(Exhausted, match="limit of 1 bots"):
        rig.bot("b")


def test_silence_counts_from_the_end_of_an_open_update(rig):
    bot = rig.bot("b")
    rig.silent.add(bot.id)
    rig.advance(22)
    rig.core.sessions.hang_up(bot, rig.now)
    rig.advance(29)
    assert bot.session
    rig.advance(1)
    assert not bot.session


def test_short_stalls_put_a_bots_death_off_by_their_length_and_no_more(rig):
    bot = rig.bot("b")
    rig.silence(bot)
    for _ in range(29):
        rig.advance(1)
        rig.now += 3
        rig.core.note_stall(rig.now, 3)
    rig.advance(0.5)
    assert bot.session
    rig.advance(0.5)
    assert not bot.session


def test_repeated_long_stalls_start_a_bots_timeout_afresh_only_once(rig):
    bot = rig.bot("b")
    rig.silence(bot)
    for _ in range(6):
        rig.advance(5)
        rig.now += 12
        rig.core.note_stall(rig.now, 12)
    rig.advance(4.5)
    assert bot.session
    rig.advance(0.5)
    assert not bot.session


def test_after_a_long_stall_a_bot_has_its_whole_timeout_again(rig):
    bot = rig.bot("b")
    rig.silence(bot)
    rig.advance(29)
    rig.now += 10
    rig.core.note_stall(rig.now, 10)
    rig.advance(29)
    assert bot.session

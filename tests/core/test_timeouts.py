"""The server's own enforcement of an action's timeout, and what it keeps of a stopped command."""

import pytest

from matchyard.common.errors import Code
from matchyard.protos import dialect
from matchyard.scheduler.core.attempts.attempts import STOPPING_SECONDS_MAX
from matchyard.scheduler.core.model import LeaseState, Outcome, Reason, Report, State

CURRENT = f"hold-while-busy=true {dialect.REVISION}=1"


def report_running(rig, lease, seconds, grace=10):
    return rig.update(lease.bot, Report(lease.id, LeaseState.ACTIVE, running_seconds=seconds, grace_seconds=grace))


def test_our_bot_is_judged_by_how_long_the_command_has_run(rig):
    bot, job = rig.bot("ours", configs=CURRENT), rig.submit(timeout=60)
    lease = job.lease
    rig.advance(2 * 3600)  # Fetching inputs.
    assert not report_running(rig, lease, 60 + 10 + 30)
    assert not report_running(rig, lease, 300, grace=600)
    assert job.state == State.RUNNING
    assert report_running(rig, lease, 60 + 10 + 31)
    assert (job.state, job.reason, job.outcome.code) == (State.FAILED, Reason.Timeout, Code.DEADLINE_EXCEEDED)
    assert (lease.state, bot.has_slot) == (LeaseState.CANCELLED, False)
    rig.update(bot, Report(lease.id, LeaseState.CANCELLED))
    assert bot.has_slot


def test_a_slow_upload_after_a_timeout_still_brings_the_output(rig):
    bot, job = rig.bot("ours", configs=CURRENT), rig.submit(timeout=60)
    report_running(rig, job.lease, 69)
    rig.advance(2 * 3600)
    rig.poll(bot, Report(job.lease.id, LeaseState.COMPLETED, Outcome(Code.DEADLINE_EXCEEDED, result="output")))
    assert (job.reason, job.outcome.result) == (Reason.Timeout, "output")


@pytest.mark.parametrize("configs", ["", "hold-while-busy=true"], ids=["other", "released"])
def test_a_bot_that_does_not_say_gets_half_an_hour_more(rig, configs):
    rig.bot("theirs", configs=configs)
    job = rig.submit(timeout=60)
    rig.advance(60 + 1800)
    assert job.state == State.RUNNING
    rig.advance(1)
    assert (job.reason, len(job.attempts)) == (Reason.Timeout, 1)
    assert "timed out after 1" in job.outcome.message


def test_a_bot_cannot_escape_by_never_accepting_the_lease(rig):
    bot, job = rig.bot("theirs"), rig.submit(timeout=1)
    rig.core.sessions.answer(bot, rig.now)
    rig.now += 1802
    rig.update(bot)
    assert job.reason == Reason.Timeout


def test_a_result_that_waited_for_the_server_wins(rig):
    bot, job = rig.bot("theirs"), rig.submit(timeout=1)
    rig.poll(bot)
    rig.now += 3 * 3600
    rig.core.forgive_silence(rig.now)
    rig.core.tick(rig.now)
    rig.finish(job)
    assert job.state == State.COMPLETED


@pytest.mark.parametrize("ending", ["confirmed", "lost", "never"])
def test_a_cancelled_job_is_stopping_until_its_process_is_gone(rig, ending):
    bot, job = rig.bot("ours", configs=CURRENT), rig.submit()
    lease = job.lease
    rig.poll(bot)
    rig.cancel(job)
    rig.advance(60)
    assert job.is_stopping
    if ending == "confirmed":
        rig.poll(bot, Report(lease.id, LeaseState.CANCELLED))
    elif ending == "lost":
        rig.silence(bot)
    rig.advance({"confirmed": 0, "lost": 36, "never": STOPPING_SECONDS_MAX}[ending])
    assert not (job.is_stopping or rig.core.jobs.stopping)

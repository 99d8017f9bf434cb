"""Jobs that wait for their bot to start again."""

import pytest

from matchyard.scheduler.core.model import Bot, BotStatus, Reason, State
from tests.core.rig import Rig, offer, where
from tests.core.test_retirement import forget


@pytest.fixture
def rig():
    rig = Rig()
    rig.first, _ = rig.bot("a"), rig.bot("b")
    rig.job = rig.submit(bots=["a"], restart_seconds=100)
    rig.later = rig.submit(bots=["b"], after_any=(rig.job.id,))
    return rig


def stop(rig):
    rig.finish(rig.job, status=BotStatus.BOT_TERMINATING)
    rig.silence(rig.first)


def return_unhealthy(rig):
    rig.core.sessions.register(Bot("a", "", offer(), "second", BotStatus.UNHEALTHY), rig.now)
    rig.silent.clear()
    rig.settle()


def test_the_job_succeeds_once_the_bot_is_back_and_healthy(rig):
    stop(rig)
    rig.advance(50)
    return_unhealthy(rig)
    assert (rig.job.state, where(rig.later)) == (State.RUNNING, None)
    rig.poll(rig.first, status=BotStatus.OK)
    assert (rig.job.state, rig.job.outcome.exit_code, where(rig.later)) == (State.COMPLETED, 0, "b")
    rig.advance(100)
    assert not rig.core.jobs.restarts.by_bot


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        ([stop], "did not come back within 1m40s"),
        ([lambda rig: rig.finish(rig.job)], "did not restart within"),
        ([stop, return_unhealthy], "came back, and was not healthy"),
    ],
)
def test_the_job_fails_if_the_bot_does_not_return_in_time(rig, steps, why):
    for step in steps:
        step(rig)
    rig.advance(99)
    assert rig.job.state == State.RUNNING
    rig.advance(1)
    assert (rig.job.reason, len(rig.job.attempts)) == (Reason.BotLost, 1) and why in rig.job.outcome.message


def test_the_server_s_own_outage_does_not_count(rig):
    stop(rig)
    rig.advance(90)
    rig.core.forgive_silence(rig.now)
    rig.advance(99)
    assert rig.job.state == State.RUNNING


def test_a_failed_command_does_not_wait(rig):
    rig.finish(rig.job, 3)
    assert rig.job.reason == Reason.NonZeroExitCode


@pytest.mark.parametrize("end", [lambda rig: rig.cancel(rig.job), lambda rig: forget(rig, "a")])
def test_the_wait_ends_with_a_cancellation_or_with_the_bot(rig, end):
    stop(rig)
    end(rig)
    assert rig.job.state in (State.CANCELLED, State.FAILED) and where(rig.later) == "b"
    rig.bot("a")
    rig.advance(100)
    assert not rig.core.jobs.restarts.by_bot

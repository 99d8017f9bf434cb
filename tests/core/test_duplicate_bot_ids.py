"""Two bots with one id, and one bot that starts again."""

import pytest

from matchyard.protos import dialect
from matchyard.scheduler.core.duplicate_bot_ids import Claim
from matchyard.scheduler.core.model import Bot, BotStatus
from tests.core.rig import offer

CURRENT = f"hold-while-busy=true {dialect.REVISION}=1 update-period=1"


class Newcomer:
    def __init__(self, rig, configs=CURRENT):
        self.rig, self.asked_at, self.bot = rig, rig.now, Bot("a", "", offer(configs=configs), "new")

    def claim(self):
        claim = self.rig.core.sessions.claim(self.bot, self.asked_at, self.rig.now)
        self.rig.settle()
        return claim


@pytest.mark.parametrize("configs", [CURRENT, ""])
def test_a_twin_is_refused_and_the_clash_is_noted_once(rig, configs):
    first, job = rig.bot("a", configs=CURRENT), rig.submit()
    for _ in range(3):
        twin = Newcomer(rig, configs)
        assert twin.claim() == Claim.UNDECIDED
        assert "a" in rig.effects.woken
        rig.advance(1)
        assert twin.claim() == Claim.REFUSED
    assert job.lease.bot is first
    assert [event.kind for event in rig.events] == ["registered", "clash"]
    assert first.has_clash(rig.now + 899)
    assert not first.has_clash(rig.now + 901)


@pytest.mark.parametrize(("period", "seconds"), [("1", 6), ("3600", 15), ("nonsense", 5)])
def test_a_silent_bot_is_replaced_once_it_has_had_time_to_answer(rig, period, seconds):
    rig.silence(rig.bot("a", configs=CURRENT.replace("period=1", f"period={period}")))
    new = Newcomer(rig)
    rig.advance(seconds - 0.5)
    assert new.claim() == Claim.UNDECIDED
    rig.advance(0.5)
    assert new.claim() == Claim.GRANTED


def test_time_that_the_server_was_frozen_does_not_count(rig):
    rig.silence(rig.bot("a", configs=CURRENT))
    twin = Newcomer(rig)
    rig.now += 20
    rig.core.forgive_silence(rig.now)
    assert twin.claim() == Claim.UNDECIDED


def test_the_work_folders_lock_spares_the_wait_unless_a_twin_has_it_too(rig):
    locked = f"{CURRENT} work-lock=x"
    first = rig.bot("a", configs=locked)
    rig.silence(first)
    assert Newcomer(rig, f"{CURRENT} work-lock=y").claim() == Claim.UNDECIDED
    assert Newcomer(rig, locked).claim() == Claim.GRANTED

    rig.poll(first)
    twin = Newcomer(rig, locked)
    assert twin.claim() == Claim.UNDECIDED
    rig.silence(first)
    rig.now += 0.5
    assert twin.claim() == Claim.UNDECIDED
    rig.poll(first)
    assert twin.claim() == Claim.REFUSED
    rig.silence(first)
    assert Newcomer(rig, locked).claim() == Claim.UNDECIDED


def test_a_successor_waits_for_a_bot_that_is_finishing_its_jobs(rig):
    first, job = rig.bot("a", configs=CURRENT), rig.submit()
    new = Newcomer(rig)
    rig.now += 1
    rig.poll(first, status=BotStatus.BOT_TERMINATING)
    assert new.claim() == Claim.POSTPONED
    rig.finish(job)
    assert new.claim() == Claim.GRANTED
    assert not first.has_clash(rig.now)


@pytest.mark.parametrize("configs", ["", "hold-while-busy=true"], ids=["other", "released"])
def test_other_and_released_bots_are_replaced_at_once(rig, configs):
    rig.bot("a", configs=configs)
    assert Newcomer(rig).claim() == Claim.GRANTED

"""Forgetting bots and devices."""

import pytest

from matchyard.common.errors import NotFound, NotReady
from matchyard.scheduler.core.model import BotStatus, Reason, State
from matchyard.scheduler.core.retirement import Retirement
from tests.core.rig import Rig, where
from tests.core.test_inventory import BROKEN, PHONE, phones, plug, set_hold


def forget(rig, bot_id, handle=""):
    retirement = Retirement(rig.core, bot_id, handle, "olga")
    failed = retirement.fail(list(filter(retirement.strands, rig.core.jobs.live.values())), rig.now)
    retirement.finish(rig.now)
    rig.settle()
    return failed


@pytest.mark.parametrize("dead_for", [0, 60, 2000])
def test_a_bot_goes_with_its_holds_and_the_jobs_that_only_it_could_run(dead_for):
    rig = Rig()
    old, other = rig.bot("old", **phones({"A": "SERIAL-A"})), rig.bot("other")
    for bot in (old, other):
        rig.hold(bot, BROKEN)
    set_hold(rig, "old", "A", BROKEN)
    kept = [rig.submit(bots=["old", "other"]), rig.submit(PHONE), rig.submit(bots=["new"]), rig.submit("id=!old")]
    pinned = [rig.submit(bots=["old"]), rig.submit("id=old|gone"), rig.submit("device:phone:id=A")]
    pinned.append(rig.submit(bots=["old"], after_any=(kept[0].id,)))
    with pytest.raises(NotReady, match="stop it first"):
        forget(rig, "old")
    rig.poll(old, status=BotStatus.BOT_TERMINATING)
    rig.silence(old)
    rig.advance(dead_for)
    assert forget(rig, "old") == [job.id for job in pinned]
    assert {job.reason for job in pinned} == {Reason.NoMatchingBot} and "forgotten" in pinned[0].outcome.message
    assert {job.state for job in kept} == {State.PENDING}
    assert (list(rig.core.fleet.bots), list(rig.core.holds.by_bot)) == (["other"], ["other"])
    rig.advance(1000)
    rig.bot("old", slots=2, **phones({"A": "SERIAL-A"}))
    assert where(kept[1]) == "old"


def test_a_device_goes_only_once_it_is_missing_and_leaves_its_namesakes():
    rig = Rig()
    lab, twin = (rig.bot(name, **phones({"emulator": "", name: ""})) for name in ("lab", "twin"))
    for bot in (lab, twin):
        set_hold(rig, bot.id, "emulator", BROKEN)
    anywhere, here = rig.submit("device:a:id=emulator"), rig.submit("device:a:id=emulator", bots=["lab"])
    with pytest.raises(NotReady, match="unplug it"):
        forget(rig, "lab", "emulator")
    plug(rig, lab, lab="")
    assert forget(rig, "lab", "emulator") == [here.id]
    assert anywhere.state == State.PENDING and not lab.holds and twin.holds
    with pytest.raises(NotFound, match="nothing is known"):
        forget(rig, "lab", "emulator")


def test_jobs_that_are_pinned_to_a_bot_of_which_nothing_is_left_fail_too():
    rig = Rig(on_demand={"cloud": "os=linux"})
    job = rig.submit(bots=["long-gone"])
    assert forget(rig, "long-gone") == [job.id]
    with pytest.raises(NotFound):
        forget(rig, "long-gone")
    with pytest.raises(NotReady, match="remove it from the configuration"):
        forget(rig, "cloud")

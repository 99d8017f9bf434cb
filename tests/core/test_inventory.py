"""Devices that go missing, and holds that follow a device to another handle or host."""

import random

import pytest

from matchyard.common.errors import BadRequest
from matchyard.common.limits import DEVICES_PER_BOT_MAX
from matchyard.scheduler.core.inventory import MISSING_KEPT_SECONDS
from matchyard.scheduler.core.model import Availability, Hold
from matchyard.scheduler.core.sight import Sight
from matchyard.scheduler.engine.state.encoding import decode_holds, encode_holds
from matchyard.scheduler.engine.views.bots import bot_view
from tests.core.rig import Rig, offer, where

PHONE = "device:phone:model=pixel-6"
BROKEN = Hold(Availability.QUARANTINED, "swollen battery")


def phones(ids):
    """`ids` has the hardware id of each handle."""
    configs = " ".join(f"hardware-id:{handle}={one}" for handle, one in ids.items() if one)
    return {"devices": dict.fromkeys(ids, "model=pixel-6"), "configs": configs}


def plug(rig, bot, **ids):
    rig.poll(bot, offer=offer(**phones(ids)))


def set_hold(rig, bot_id, handle, hold):
    rig.core.inventory.set_hold(bot_id, handle, hold, "olga", rig.now)
    rig.settle()


def skip(rig, seconds):
    rig.now += seconds
    rig.advance(1)


def test_an_unplugged_device_is_missing_until_it_returns_here_or_elsewhere():
    rig = Rig()
    one, two = rig.bot("one", **phones({"A": "a", "B": ""})), rig.bot("two")
    rig.advance(5)
    plug(rig, one)
    assert {handle: device.last_seen for handle, device in one.holds.missing.items()} == {"A": rig.now, "B": rig.now}
    assert decode_holds(encode_holds(rig.effects.holds["one"])) == one.holds
    assert where(rig.submit(PHONE)) is None
    plug(rig, two, C="a", B="")
    assert list(one.holds.missing) == ["B"]
    plug(rig, one, B="")
    assert rig.core.holds.by_bot == {}


def test_a_device_that_went_while_its_bot_was_down_was_last_seen_with_the_bot():
    rig = Rig()
    bot, seen = rig.bot("one", **phones({"A": "a"})), rig.now
    rig.silence(bot)
    rig.advance(100)
    assert rig.bot("one").holds.missing["A"].last_seen == seen


@pytest.mark.parametrize("old_host", ["notices", "notices late", "is dead", "is forgotten"])
def test_a_hold_follows_its_device(old_host):
    rig = Rig()
    one, two = rig.bot("one", **phones({"A": "a"})), rig.bot("two")
    set_hold(rig, "one", "A", BROKEN)
    job = rig.submit(PHONE)
    if old_host == "notices":
        plug(rig, one)
    elif old_host != "notices late":
        rig.silence(one)
        rig.advance(60 if old_host == "is dead" else 1000)
    plug(rig, two, B="a")
    assert (two.holds.devices, where(job)) == ({"B": BROKEN}, None)
    assert rig.events[-1].detail == "device B, by the hold on A at one: swollen battery"
    set_hold(rig, "two", "B", None)
    assert where(job) == "two"
    if old_host == "notices late":
        plug(rig, one)
    rig.advance(1000)
    assert rig.core.holds.by_bot == {}


def test_a_hold_stays_with_the_phone_when_its_address_goes_to_another():
    rig = Rig()
    bot = rig.bot("one", **phones({"ip1": "a", "ip2": "b"}))
    set_hold(rig, "one", "ip1", BROKEN)
    plug(rig, bot, ip1="b", ip2="a")
    assert (bot.holds.devices, bot.holds.missing) == ({"ip2": BROKEN}, {})
    plug(rig, bot, ip2="b")
    assert (bot.holds.devices, list(bot.holds.missing)) == ({"a": BROKEN}, ["a"])
    plug(rig, bot, ip2="b", a="a")
    assert (bot.holds.devices, bot.holds.missing) == ({"a": BROKEN}, {})


def test_a_hold_without_a_hardware_id_stays_with_its_bot_and_handle():
    rig = Rig()
    one = rig.bot("one", **phones({"emulator-5554": ""}))
    set_hold(rig, "one", "emulator-5554", BROKEN)
    plug(rig, one)
    rig.bot("two", **phones({"emulator-5554": ""}))
    assert (where(rig.submit(PHONE)), one.holds.devices) == ("two", {"emulator-5554": BROKEN})


def test_however_phones_move_exactly_the_quarantined_ones_are_held_and_the_absent_ones_missing():
    rig, dice = Rig(), random.Random(1)
    bots = {name: rig.bot(name) for name in ("one", "two", "three")}
    racks, broken, seen = {name: {} for name in bots}, set(), set()
    for _ in range(600):
        name = dice.choice(list(bots))
        elsewhere = {one for other in racks if other != name for one in racks[other].values()}
        free = sorted(set("abcde") - elsewhere)
        chosen = dice.sample(free, dice.randint(0, min(len(free), 3)))
        racks[name] = dict(zip(dice.sample(["ip1", "ip2", "ip3"], len(chosen)), chosen, strict=True))
        plug(rig, bots[name], **racks[name])
        seen.update(chosen)
        for handle, phone in racks[name].items():
            assert (handle in bots[name].holds.devices) == (phone in broken)
            if dice.random() < 0.2:
                broken ^= {phone}
                set_hold(rig, name, handle, BROKEN if phone in broken else None)
        missing = [device.hardware_id for bot in bots.values() for device in bot.holds.missing.values()]
        assert sorted(missing) == sorted(seen - elsewhere - set(chosen))


@pytest.mark.parametrize("has_limited_readers", [False, True])
def test_with_authentication_a_bot_has_no_say_in_another_instances_holds(has_limited_readers):
    rig = Rig(has_limited_readers=has_limited_readers)
    one = rig.bot("one", instance="red", **phones({"A": "a"}))
    set_hold(rig, "one", "A", BROKEN)
    plug(rig, one)
    two = rig.bot("two", instance="blue", **phones({"A": "a"}))
    assert (bool(one.holds.devices), bool(two.holds.devices)) == (has_limited_readers, not has_limited_readers)
    assert rig.bot("three", instance="red", **phones({"A": "a"})).holds.devices == {"A": BROKEN}


def test_a_limited_reader_sees_no_device_that_a_bot_lost_while_it_served_others():
    rig = Rig(has_limited_readers=True)
    rig.bot("one", instance="red", **phones({"A": "a"}))
    rig.bot("one", instance="blue", **phones({"B": "b"}))
    bot = rig.bot("one", instance="blue")
    assert [one.handle for one in bot_view(bot, rig.now, Sight(frozenset({"blue"}))).missing_devices] == ["B"]
    assert [one.handle for one in bot_view(bot, rig.now, Sight()).missing_devices] == ["A", "B"]


def test_missing_devices_are_limited_in_number_and_age_unless_they_are_held():
    rig = Rig()
    bot = rig.bot("one", **phones({"held": "h", "oldest": "o"}))
    set_hold(rig, "one", "held", BROKEN)
    plug(rig, bot, **{f"p{number}": "" for number in range(DEVICES_PER_BOT_MAX - 1)})
    rig.advance(1)
    plug(rig, bot)
    assert (len(bot.holds.missing), "oldest" in bot.holds.missing) == (DEVICES_PER_BOT_MAX, False)
    skip(rig, MISSING_KEPT_SECONDS - 100)
    assert len(bot.holds.missing) == DEVICES_PER_BOT_MAX
    skip(rig, 86_400)
    assert list(bot.holds.missing) == ["held"]
    set_hold(rig, "one", "held", None)
    skip(rig, 86_400)
    assert rig.core.holds.by_bot == {}


def test_a_hardware_id_has_a_limit_and_makes_no_device_rare():
    assert len({device.kind for device in offer(**phones({"A": "a", "B": "b"})).devices.values()}) == 1
    with pytest.raises(BadRequest, match="hardware id of the device 'A' is over 256"):
        offer(**phones({"A": "a" * 257}))


@pytest.mark.parametrize("need", [PHONE, "device:phone:id=R5CT11"])
def test_a_job_that_waits_for_a_missing_device_is_told_so_and_not_of_a_spelling(need):
    rig = Rig()
    bot = rig.bot("one", devices={"R5CT10": "model=pixel-8", "R5CT11": "model=pixel-6"})
    rig.poll(bot, offer=offer(devices={"R5CT10": "model=pixel-8"}))
    missing = "R5CT11 would do for 'phone', but it is missing from one"
    assert rig.explain(need).hints == (missing,)
    assert rig.explain(f"{need} gpu=t4").hints[0] == missing and "'gpu'" in rig.explain(f"{need} gpu=t4").hints[1]
    assert "did you mean" in rig.explain("device:phone:model=pixel8").summary

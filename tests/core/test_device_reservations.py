"""Reservations of single devices."""

import pytest

from matchyard.common.errors import NotFound, NotReady
from matchyard.scheduler.core.model import DeviceReservation, Reservation
from matchyard.scheduler.core.placement.shortlists import SELECTIVE_SHAPES_TRIED_MAX
from matchyard.scheduler.engine.state.encoding import decode_holds, encode_holds
from tests.core.rig import Rig, where
from tests.core.test_inventory import PHONE, phones, plug


def borrow(rig, bot_id, handle, name="debug", seconds=100):
    rig.core.holds.reserve_device(DeviceReservation(name, rig.now + seconds, "ada"), bot_id, handle, rig.now)
    rig.settle()


@pytest.fixture
def rig():
    rig = Rig()
    rig.lab = rig.bot("lab", slots=4, **phones({"A": "SERIAL-A", "B": ""}))
    borrow(rig, "lab", "A")
    return rig


def test_the_device_serves_only_the_reservation_and_its_bot_serves_everyone(rig):
    other, waiting, plain = rig.submit(PHONE), rig.submit("device:phone:id=A"), rig.submit()
    assert (other.lease.devices, where(plain)) == ({"phone": "B"}, "lab")
    assert "the devices are reserved for 'debug'" in rig.why(waiting)
    rig.finish(other)
    first, second = (rig.submit(PHONE, reservation="debug") for _ in range(2))
    assert (first.lease.devices, where(second)) == ({"phone": "A"}, None)
    assert "asks for none" in rig.why(rig.submit(reservation="debug"))
    assert "devices in 'debug' do not" in rig.why(rig.submit("device:phone:id=B", reservation="debug"))
    rig.finish(first)
    rig.finish(second)
    rig.advance(99)
    assert not waiting.lease
    rig.advance(1)
    assert waiting.lease.devices == {"phone": "A"}
    assert rig.events[-1].detail == "device A, from debug, at its end"


def test_bots_that_differ_only_in_a_reserved_device_are_told_apart():
    rig = Rig()
    for number in range(SELECTIVE_SHAPES_TRIED_MAX + 1):
        rig.submit(reservation=f"absent-{number}")
    jobs = [rig.submit(PHONE, reservation="debug")]
    for name in "abc":
        rig.bot(name, **phones({"A": ""}))
    borrow(rig, "b", "A")
    borrow(rig, "a", "A", name="other")
    jobs += [rig.submit(PHONE), rig.submit(PHONE, reservation="other")]
    assert list(map(where, jobs)) == ["b", "c", "a"]


def test_reservations_do_not_overlap(rig):
    holds = rig.core.holds
    with pytest.raises(NotReady, match="A on the bot 'lab' is already reserved for 'debug'"):
        borrow(rig, "lab", "A", name="other")
    with pytest.raises(NotReady, match="already reserved for 'debug'"):
        holds.reserve(Reservation("other", rig.now + 9), ["lab"], "olga", rig.now)
    with pytest.raises(NotFound, match="no device 'C'"):
        borrow(rig, "lab", "C")
    with pytest.raises(NotFound, match="not in the reservation 'other'"):
        holds.release_device("other", "lab", "A", "olga", rig.now)
    assert decode_holds(encode_holds(rig.lab.holds)) == rig.lab.holds
    holds.reserve(Reservation("debug", rig.now + 9), ["lab"], "olga", rig.now)
    with pytest.raises(NotReady, match="the bot 'lab' is already reserved"):
        borrow(rig, "lab", "B", name="other")
    assert where(rig.submit(f"{PHONE} device:second:model=pixel-6", reservation="debug")) == "lab"
    holds.release("debug", [], "olga", rig.now)
    assert not holds.by_bot


def test_a_reservation_follows_its_device_to_another_handle_and_host(rig):
    plug(rig, rig.lab, wifi="SERIAL-A", B="")
    assert rig.lab.holds.reserved_devices.keys() == {"wifi"}
    rig.silence(rig.lab)
    rig.advance(40)
    other = rig.bot("other", **phones({"usb": "SERIAL-A"}))
    assert rig.core.holds.reserved("debug") == ["other"]
    assert where(rig.submit(PHONE, reservation="debug")) == "other"
    rig.advance(60)
    assert not other.holds.reserved_devices

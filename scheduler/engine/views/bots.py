"""Turns bots into the messages that the Fleet service shows."""

from collections.abc import Iterable

from ....common.needs.clauses import Properties
from ....common.needs.comparisons import AMOUNT_SCALE
from ....common.needs.masking import masked
from ....common.needs.vocabulary import ID
from ....common.text import natural_key
from ....protos import fleet_pb2
from ...core.model import Availability, Bot, Hold, Holds
from ...core.offers import Device
from ...core.sight import Sight


def _properties(properties: Properties) -> Iterable[fleet_pb2.Property]:
    for key, values in properties.items():
        if key != ID:
            yield fleet_pb2.Property(key=key, values=[masked(key, one) for one in sorted(values, key=natural_key)])


def _with_hold(reason: str, hold: Hold | None) -> str:
    """A dead bot's state hides the hold that it will come back to."""
    if hold is None:
        return reason
    kind = "drained" if hold.kind == Availability.DRAINING else "quarantined"
    return f"{reason}; {kind}" + (f": {hold.reason}" if hold.reason else "")


def absent_bot_view(bot_id: str, holds: Holds) -> fleet_pb2.Bot:
    view = fleet_pb2.Bot(id=bot_id, state=fleet_pb2.DEAD, reason=_with_hold("not seen lately", holds.bot))
    if holds.reservation:
        view.reservation, view.reserved_until = holds.reservation
    return view


def bot_view(bot: Bot, now: float, sight: Sight) -> fleet_pb2.Bot:
    bot = sight.shown(bot)
    state, reason = bot.availability
    view = fleet_pb2.Bot(
        id=bot.id,
        instance_name=bot.instance,
        state=state,  # type: ignore[arg-type]
        reason=_with_hold(reason, bot.holds.bot) if state == Availability.DEAD else reason,
        properties=_properties(bot.offer.host),
        slots=bot.offer.slots,
        job_ids=[lease.job.id for lease in bot.leases.values() if sight.sees(lease.job.instance)],
        last_seen_at=bot.last_seen,
        version=bot.version,
        pull_images=sorted(bot.offer.runtime.pulled_prefixes),
        clashed_at=bot.clashed_at if bot.has_clash(now) else 0,
    )
    for key, total in bot.offer.resources.items():
        view.resources.add(key=key, total=total / AMOUNT_SCALE, used=bot.used.get(key, 0) / AMOUNT_SCALE)
    for handle in sorted(bot.offer.devices, key=natural_key):
        device, lease = bot.offer.devices[handle], bot.busy_devices.get(handle)
        shown = view.devices.add(handle=handle, properties=_properties(device.properties))
        shown.state, shown.reason = _device_availability(bot, device)  # type: ignore[assignment]
        shown.job_id = lease.job.id if lease and sight.sees(lease.job.instance) else 0
    if bot.holds.reservation:
        view.reservation, view.reserved_until = bot.holds.reservation
    return view


def _device_availability(bot: Bot, device: Device) -> tuple[Availability, str]:
    state, reason = bot.availability
    if state != Availability.DEAD:
        if hold := bot.holds.devices.get(device.handle):
            return hold
        if device.fault:
            return Availability.QUARANTINED, device.fault
    if state in (Availability.IDLE, Availability.BUSY):
        return Availability.BUSY if device.handle in bot.busy_devices else Availability.IDLE, ""
    return state, f"its bot: {reason}" if reason else ""

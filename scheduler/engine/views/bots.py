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
from ...core.scaling.entries import Phase, Progress
from ...core.scaling.scaler import Scale
from ...core.sight import EVERYTHING, Sight


def _properties(properties: Properties) -> Iterable[fleet_pb2.Property]:
    for key, values in properties.items():
        if key != ID:
            yield fleet_pb2.Property(key=key, values=[masked(key, one) for one in sorted(values, key=natural_key)])


def _with_hold(reason: str, hold: Hold | None) -> str:
    """A dead bot's state hides the hold that it will come back to."""
    if hold is None:
        return reason
    kind = "drained" if hold.kind == Availability.DRAINING else "quarantined"
    return (f"{reason}; {kind}" if reason else kind) + (f": {hold.reason}" if hold.reason else "")


def _add_hold(view: fleet_pb2.Bot | fleet_pb2.AttachedDevice, hold: Hold | None) -> None:
    if hold:
        view.hold, view.hold_reason = hold  # type: ignore[assignment]


def _add_reservations(view: fleet_pb2.Bot, holds: Holds) -> None:
    if holds.reservation:
        view.reservation, view.reserved_until = holds.reservation
    for device in (*view.devices, *view.missing_devices) if holds.reserved_devices else ():
        if reservation := holds.reserved_devices.get(device.handle):
            device.reservation, device.reserved_until = reservation.name, reservation.until


def states_by_holds(bot: Bot) -> set[Availability]:
    """The bot's own state, and that of each hold or fault that it or one of its devices has."""
    states = {bot.availability[0]}
    if bot.holds:
        states |= held_states(bot.holds)
    if bot.fault_of() or any(map(bot.fault_of, bot.offer.devices)):
        states.add(Availability.QUARANTINED)
    return states


def held_states(holds: Holds) -> set[Availability]:
    return {hold.kind for hold in (holds.bot, *holds.devices.values()) if hold}


def _add_missing_devices(view: fleet_pb2.Bot, holds: Holds, sight: Sight) -> None:
    for handle in sorted(holds.missing, key=natural_key):
        device, hold = holds.missing[handle], holds.devices.get(handle)
        if sight.sees_bots_of(device.instance):
            shown = view.missing_devices.add(
                handle=handle,
                properties=_properties(device.properties),
                state=fleet_pb2.DEAD,
                reason=_with_hold("", hold),
                hardware_id=device.hardware_id,
                last_seen_at=device.last_seen,
            )
            _add_hold(shown, hold)


def device_states(bot: Bot) -> list[Availability]:
    return [_device_availability(bot, device)[0] for device in bot.offer.devices.values()]


def absent_bot_view(bot_id: str, holds: Holds) -> fleet_pb2.Bot:
    view = fleet_pb2.Bot(id=bot_id, state=fleet_pb2.DEAD, reason=_with_hold("not seen lately", holds.bot))
    _add_hold(view, holds.bot)
    _add_missing_devices(view, holds, EVERYTHING)
    for handle in sorted(holds.devices.keys() - holds.missing.keys(), key=natural_key):
        hold = holds.devices[handle]
        reason = _with_hold("its bot: not seen lately", hold)
        _add_hold(view.devices.add(handle=handle, state=fleet_pb2.DEAD, reason=reason), hold)
    _add_reservations(view, holds)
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
        fault=bot.fault_of(),
    )
    _add_hold(view, bot.holds.bot)
    for key, total in bot.offer.resources.items():
        view.resources.add(key=key, total=total / AMOUNT_SCALE, used=bot.used.get(key, 0) / AMOUNT_SCALE)
    for handle in sorted(bot.offer.devices, key=natural_key):
        device, lease = bot.offer.devices[handle], bot.busy_devices.get(handle)
        shown = view.devices.add(handle=handle, properties=_properties(device.properties))
        shown.state, shown.reason = _device_availability(bot, device)  # type: ignore[assignment]
        shown.fault, shown.hardware_id = bot.fault_of(handle), device.hardware_id
        _add_hold(shown, bot.holds.devices.get(handle))
        shown.job_id = lease.job.id if lease and sight.sees(lease.job.instance) else 0
    _add_missing_devices(view, bot.holds, sight)
    _add_reservations(view, bot.holds)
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


def on_demand_view(scale: Scale, sight: Sight) -> fleet_pb2.Overview.OnDemandEntry:
    entry, progress = scale.entry, scale.declared.progress or Progress()
    return fleet_pb2.Overview.OnDemandEntry(
        name=scale.name,
        instance_name=entry.instance,
        has_commands=bool(entry.start),
        min=entry.bots_min,
        max=entry.bots_max,
        wanted=scale.wanted,
        starting=scale.bots[Phase.STARTING],
        running=scale.bots[Phase.RUNNING],
        draining=scale.bots[Phase.DRAINING],
        stopping=scale.bots[Phase.STOPPING],
        progress=progress.text if sight.owns_bots_of(entry.instance) else progress.without_output,
        is_failing=progress.is_failing,
    )

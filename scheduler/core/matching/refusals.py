"""Decides whether a bot can take a job.

Every "no" is a `Refusal` that says why. Placement and explanations both use these functions, so they cannot disagree.
A new rule about where a job may run goes into one of them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ....common.needs.clauses import ANY_OF, NO_VALUES, NOT, PRESENT, Clause, Properties, first_unmet
from ....common.needs.comparisons import format_amount
from ....common.needs.language import Needs, Setting
from ....common.needs.masking import is_sensitive
from ....common.needs.run_settings import with_likely_unit
from ....common.needs.vocabulary import DEVICE_PREFIX, ID, IMAGE, MEMORY, SECRET
from ....common.text import clip
from ....common.text import count as counted
from ....common.units import format_size
from ..model import Bot, BotClass, BotStatus, Demand, Shape
from ..offers import Device, Runtime
from .memory_steps import amount_held, fills, is_too_small


class Refusal(NamedTuple):
    text: str  # Completes "3 bots …".
    key: str = ""
    lasting: bool = False  # Waiting will not help.
    instead: frozenset[str] = NO_VALUES  # What the bot has under that key.
    for_room: bool = False  # It would fit once running jobs end.


BUSY = Refusal("fit and are busy", for_room=True)
NOT_IDLE = Refusal("fit and are busy, and the job needs a whole bot", for_room=True)
NO_FREE_DEVICE = Refusal("fit and are busy: the devices are in use", for_room=True)
AVOIDED = Refusal("fit but have already failed to launch it")
FAILED_THERE = Refusal("fit but it has already failed there, and another is in service")
OTHER_DEVICES_BUSY = Refusal("fit and are busy: the devices on which it has not failed are in use", for_room=True)
PROMISED = Refusal("fit but the room is being kept for an urgent job")
_NO_DEVICES: Mapping[str, str] = {}


def class_refusal(demand: Demand, bot_class: BotClass, properties: Properties | None = None) -> Refusal | None:
    """What can be decided once for all the bots of a class.

    A class has only the keys that queued jobs name. For any other demand, pass a member's own `properties`.
    """
    properties = bot_class.properties if properties is None else properties
    if bot_class.instance and bot_class.instance != demand.instance:
        return Refusal(f"serve only the instance '{clip(bot_class.instance)}'", lasting=True)
    clauses: Iterable[Clause] = demand.needs.host
    if bot_class.runtime.pulled_prefixes:
        clauses = (one for one in clauses if not (one.key == IMAGE and bot_class.runtime.pulls(one.operands[0])))
    if clause := first_unmet(clauses, properties):
        return _unmet(clause, properties.get(clause.key, NO_VALUES))
    if demand.needs.network and bot_class.forbids_network:
        return Refusal("forbid the network", "network", lasting=True)
    if demand.function not in bot_class.functions:
        return Refusal(f"lack support for {demand.function.upper()} digests", lasting=True)
    return _runtime_refusal(demand.needs, bot_class.runtime) if demand.needs.settings else None


def _runtime_refusal(needs: Needs, runtime: Runtime) -> Refusal | None:
    if needs.bare_memory and runtime.counts_memory_in_bytes:
        text = f"have their {MEMORY} in bytes, need {with_likely_unit(needs.bare_memory)} and not {needs.bare_memory}"
        return Refusal(text, MEMORY, lasting=True)
    # Only the bot knows what an image that it serves runs in, so it refuses for itself what that cannot honour.
    serves_the_image = any(setting.key == IMAGE and runtime.serves(setting.value) for setting in needs.settings)
    for setting in needs.settings:
        key = setting.spelled_key
        if not runtime.is_current and _would_misread(runtime, setting):
            text = f"would misread {clip(key)}={clip(setting.spelled_value)} (only a current Matchyard bot reads it)"
            return Refusal(text, key, lasting=True)
        if setting.needs_sandbox and not (runtime.has_sandbox or serves_the_image):
            return Refusal(f"lack the sandbox that {clip(key)} needs", key, lasting=True)
    return None


def _would_misread(runtime: Runtime, setting: Setting) -> bool:
    """Judges a bot that takes the action's platform as it is spelled."""
    if setting.key not in (IMAGE, SECRET):
        return setting.is_new or not setting.value or setting.value != setting.spelled_value
    known_as = runtime.spelling(setting.key, setting.value)
    # Under an alias of the key, a bot only claims to have the thing, and does nothing about it.
    return known_as[0] == setting.key and known_as != (setting.spelled_key, setting.spelled_value)


def bot_refusal(demand: Demand, bot: Bot) -> Refusal | None:
    """Why this bot of a fitting class could not run the job even if it were idle."""
    needs, offer = demand.needs, bot.offer
    if refusal := _identity_refusal(needs, bot):
        return refusal
    for key, wanted in needs.resources:
        if key not in offer.resources:
            if key not in needs.estimated:
                return Refusal(f"lack {clip(key)}", key, lasting=True)
        elif offer.resources[key] < wanted:
            text = f"have {clip(key)}={format_amount(offer.resources[key])}, need {format_amount(wanted)}"
            return Refusal(text, key, lasting=True)
    if needs.devices and assign_devices(needs, offer.devices.values()) is None:
        return _device_refusal(needs, list(offer.devices.values()))
    return None


def bot_refusals(shape: Shape) -> Callable[[Bot], Refusal | None]:
    """Like `bot_refusal`, but it decides only once for all the bots that the shape cannot tell apart."""
    demand = shape.demand
    if demand.needs.identity or not (demand.needs.resources or demand.needs.devices):
        return partial(bot_refusal, demand)
    decided: dict[tuple[object, ...], Refusal | None] = {}

    def refusal(bot: Bot) -> Refusal | None:
        offer = bot.offer
        equipment = (offer.equipment, *offer.devices) if shape.by_identity else offer.equipment
        if equipment not in decided:
            decided[equipment] = bot_refusal(demand, bot)
        return decided[equipment]

    return refusal


def service_refusal(bot: Bot) -> Refusal | None:
    """Why the bot takes no jobs at all just now."""
    if bot.in_service:
        return None
    if bot.on_demand:
        return Refusal("fit and are started on demand")
    if bot.session and bot.status == BotStatus.INITIALIZING and not bot.holds.bot:
        return Refusal("fit but are still starting")
    state, reason = bot.availability
    return Refusal(f"fit but are {state.name.lower()}" + (f" ({clip(reason)})" if reason else ""))


def admit(demand: Demand, bot: Bot) -> Refusal | Mapping[str, str]:
    """Decides whether a bot that is in service and fits can start the job now. If so, returns the devices to lease."""
    needs = demand.needs
    if needs.identity and (refusal := _identity_refusal(needs, bot)):
        return refusal
    if (demand.reservation or bot.holds.reservation) and (refusal := _reservation_refusal(demand, bot)):
        return refusal
    if demand.avoid and (avoided := _avoidance(demand, bot)):
        return avoided
    if demand.expected_memory and is_too_small(bot, demand):
        return Refusal(f"fit but have less memory than {_expected(demand)}, so it waits for a larger bot", MEMORY)
    devices = _NO_DEVICES
    if needs.devices:
        free = free_devices(bot, demand.reservation)
        if (found := assign_devices(needs, free)) is None:
            return NO_FREE_DEVICE if has_working_devices(needs, bot, demand.reservation) else _unusable(demand, bot)
        if demand.avoid and (found := assign_devices(needs, _untried(demand, bot, free))) is None:
            return OTHER_DEVICES_BUSY
        devices = found
    return room_refusal(demand, bot) or devices


def _reservation_refusal(demand: Demand, bot: Bot) -> Refusal | None:
    if whole := bot.holds.reservation:
        return None if whole.name == demand.reservation else Refusal(f"fit but are reserved for '{clip(whole.name)}'")
    if not demand.reservation:
        return None
    if all(one.name != demand.reservation for one in bot.holds.reserved_devices.values()):
        return Refusal(f"fit but are not in the reservation '{clip(demand.reservation)}'")
    if not demand.needs.devices:
        return Refusal(f"fit but have only a device in '{clip(demand.reservation)}', and the job asks for none")
    return None


def _unusable(demand: Demand, bot: Bot) -> Refusal:
    """Why the job cannot have the bot's devices, even when they are free."""
    if not (found := assign_devices(demand.needs, usable_devices(bot))):
        return Refusal("fit but the devices are drained, quarantined or out of service")
    for handle in found.values():
        if (other := bot.holds.reserved_devices.get(handle)) and other.name != demand.reservation:
            return Refusal(f"fit but the devices are reserved for '{clip(other.name)}'")
    return Refusal(f"fit but the devices in '{clip(demand.reservation)}' do not, or are not in service")


def _avoidance(demand: Demand, bot: Bot) -> Refusal | None:
    """Why a job that runs again keeps off this bot, whatever else runs there."""
    if bot.id in demand.avoid:
        return AVOIDED
    if (bot.id, "") in demand.avoid:
        return FAILED_THERE
    usable = usable_devices(bot, demand.reservation)
    untried = _untried(demand, bot, usable)
    return FAILED_THERE if len(untried) < len(usable) and assign_devices(demand.needs, untried) is None else None


def _untried(demand: Demand, bot: Bot, devices: Iterable[Device]) -> list[Device]:
    return [device for device in devices if (bot.id, device.handle) not in demand.avoid]


def room_refusal(demand: Demand, bot: Bot) -> Refusal | None:
    """Why the jobs that the bot is running leave no room for this one."""
    if not bot.has_slot:
        return BUSY
    if demand.exclusive and bot.leases:
        return NOT_IDLE
    needs, totals = demand.needs, bot.offer.resources
    for key, wanted in needs.resources:
        # An estimate asks nothing of a bot that does not count that resource.
        if bot.used.get(key, 0) + wanted > totals.get(key, 0) and (key in totals or key not in needs.estimated):
            return Refusal(f"fit and are busy: too little {clip(key)} is free", key, for_room=True)
    if (step := demand.expected_memory) and bot.leases:
        if fills(step, bot):
            return Refusal(f"fit and are busy, and it needs a whole bot for {_expected(demand)}", MEMORY, for_room=True)
        if (held := amount_held(step, bot)) and bot.used.get(MEMORY, 0) + held > totals[MEMORY]:
            text = f"fit and are busy: too little memory is free for {_expected(demand)}"
            return Refusal(text, MEMORY, for_room=True)
    return None


def _expected(demand: Demand) -> str:
    return f"the {format_size(demand.expected_memory)} that earlier runs suggest"


def usable_devices(bot: Bot, reservation: str | None = None) -> list[Device]:
    """Those in service. With `reservation`, which is "" for none, only those that are not kept from its jobs."""
    holds = bot.holds
    working = [one for one in bot.offer.devices.values() if not one.fault and one.handle not in holds.devices]
    if reservation is None or not holds.reserved_devices:
        return working
    # A reservation of the whole bot is judged by itself, so it keeps no device from anyone here.
    others = reservation if holds.reservation else ""
    names = {handle: one.name for handle, one in holds.reserved_devices.items()}
    return [one for one in working if names.get(one.handle, others) == reservation]


def has_working_devices(needs: Needs, bot: Bot, reservation: str) -> bool:
    return not needs.devices or assign_devices(needs, usable_devices(bot, reservation)) is not None


def is_available(demand: Demand, bot: Bot) -> bool:
    """Whether only its running jobs could keep a fitting bot from starting this one."""
    return (
        bot.in_service
        and not (demand.avoid and _avoidance(demand, bot))
        and not is_too_small(bot, demand)
        and not _reservation_refusal(demand, bot)
        and has_working_devices(demand.needs, bot, demand.reservation)
    )


def free_devices(bot: Bot, reservation: str | None = None) -> list[Device]:
    return [device for device in usable_devices(bot, reservation) if device.handle not in bot.busy_devices]


def assign_devices(needs: Needs, devices: Iterable[Device]) -> dict[str, str] | None:
    """A handle for each label, all different, or None if there is no such assignment.

    Bipartite matching by augmenting paths: a label may push an earlier one to its next choice.
    """
    devices = list(devices)
    if len(devices) < len(needs.devices):
        return None
    choices = {
        label: [device.handle for device in devices if not first_unmet(clauses, device.properties)]
        for label, clauses in needs.devices
    }
    if not all(choices.values()):
        return None
    holders: dict[str, str] = {}

    def seat(label: str, tried: set[str]) -> bool:
        for handle in sorted(choices[label], key=holders.__contains__):
            if handle not in tried:
                tried.add(handle)
                if handle not in holders or seat(holders[handle], tried):
                    holders[handle] = label
                    return True
        return False

    if not all(seat(label, set()) for label in choices):
        return None
    return dict(sorted((label, handle) for handle, label in holders.items()))


def suits(needs: Needs, device: Device) -> bool:
    return any(not first_unmet(clauses, device.properties) for _, clauses in needs.devices)


def _identity_refusal(needs: Needs, bot: Bot) -> Refusal | None:
    if clause := first_unmet(needs.identity, {ID: frozenset({bot.id})}):
        return Refusal(f"are excluded by {clause}" if clause.sign == NOT else f"lack {clause}", ID, lasting=True)
    return None


def _unmet(clause: Clause, values: frozenset[str]) -> Refusal:
    key = clause.spelled_key
    if is_sensitive(key):
        return Refusal(f"lack {clause}", key, lasting=True)
    if clause.sign == NOT:
        text = f"have {clip(key)}={clip(clause.operands[0])}, need {clip(clause.spelled_value)}"
        return Refusal(text, key, lasting=True)
    if clause.sign in (ANY_OF, PRESENT) or not values:
        return Refusal(f"lack {clause}", key, lasting=True, instead=values)
    text = f"have {clip(key)}={clip(','.join(sorted(values)))}, need {clip(clause.spelled_value)}"
    return Refusal(text, key, lasting=True)


def _device_refusal(needs: Needs, devices: Sequence[Device]) -> Refusal:
    for _, clauses in needs.devices:
        # Narrowing clause by clause blames the need that the closest devices fail.
        closest = devices
        for clause in clauses:
            values = [device.properties.get(clause.key, NO_VALUES) for device in closest]
            closest = [device for device, has in zip(closest, values, strict=True) if clause.accepts(has)]
            if not closest:
                return _unmet(clause, NO_VALUES.union(*values))
    labels = ", ".join(DEVICE_PREFIX + label for label, _ in needs.devices)
    text = f"lack {counted(len(needs.devices), 'separate device')} for {clip(labels, 160)}"
    return Refusal(text, DEVICE_PREFIX + needs.devices[0][0], lasting=True)

"""Finds the values of a key that a job could have if every bot and device were in service."""

from collections.abc import Callable, Iterator

from ..common.needs.clauses import first_unmet, read_clauses
from ..common.needs.vocabulary import ID, Vocabulary
from ..common.text import clip
from .needs import Pairs, exactly, values_in
from .values import Bot, Device

Matching = Callable[[Pairs], list[Bot]]  # The bots that fit some needs, whatever their state.


def lends_device(bot: Bot, reservation: str) -> bool:
    """Says whether the reservation has a device of this bot, without having the whole bot."""
    return bool(reservation) and not bot.reservation and any(one.reservation == reservation for one in bot.devices)


def obstacles(
    matching: Matching, key: str, needs: Pairs, reservation: str, working: set[str]
) -> Iterator[tuple[str, str]]:
    """Yields each value, with what keeps a job from a bot or device that has it. It may leave out `working`."""

    def bots(wanted: Pairs) -> list[Bot]:
        return [
            bot for bot in matching(wanted) if reservation in ("", bot.reservation) or lends_device(bot, reservation)
        ]

    if not key.startswith("device:"):
        yield from ((value, _cause(bot)) for bot in bots(needs) for value in values_in(bot.id, bot.properties, key))
        return
    label, _, name = key.removeprefix("device:").partition(":")
    prefix = f"device:{label}:"
    for value in {value for bot in bots(needs) for one in bot.devices for value in _values(one, name)} - working:
        for bot in bots([*needs, (key, exactly(key, value))]):
            yield from ((value, _cause(bot, one)) for one in bot.devices if value in _values(one, name))
    # The server matches no missing device. Of a bot that it has forgotten, those devices are all that it knows.
    hosts = bots([need for need in needs if not need[0].startswith("device:")])
    own = [(need.removeprefix(prefix), value) for need, value in needs if need.startswith(prefix)]
    clauses = read_clauses(own, Vocabulary())
    for bot in (*hosts, *(bot for bot in bots([]) if not bot.slots)):
        for device in bot.missing_devices:
            properties = {ID: [device.handle], **device.properties}
            if not first_unmet(clauses, {has: frozenset(values) for has, values in properties.items()}):
                yield from ((value, _cause(bot, device)) for value in _values(device, name))


def _values(device: Device, name: str) -> set[str]:
    return values_in(device.handle, device.properties, name)


def _cause(bot: Bot, device: Device | None = None) -> str:
    def state(of: Bot | Device) -> str:
        return f"{of.state} ({clip(of.reason, 200)})" if of.reason else of.state

    if device and bot.state.takes_work and not device.state.takes_work:
        return f"{device.handle} on {bot.id} is {state(device)}"
    if not bot.state.takes_work:
        return f"{bot.id} is {state(bot)}"
    if device and device.reservation:
        return f"{device.handle} on {bot.id} is reserved for {device.reservation}"
    if bot.reservation:
        return f"{bot.id} is reserved for {bot.reservation}"
    return f"a device that the job needs on {bot.id} is not available"

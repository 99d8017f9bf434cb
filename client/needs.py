"""Collects and splits needs in the forms that callers write them. Only the server decides whether they are valid."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral
from typing import TypeAlias

from ..common.errors import BadRequest
from ..common.needs.vocabulary import LITERAL_KEYS, Vocabulary
from ..common.text import checked_text, clip
from ..protos import remote_execution_pb2 as re_pb
from .values import Bot, Properties

Pairs: TypeAlias = list[tuple[str, str]]
NeedValue: TypeAlias = str | float | Decimal
# Needs are written as `{"os": "linux", "feature": ["a", "b"], "resources:cpu": 4}`, or as the same in pairs.
Needs: TypeAlias = Mapping[str, NeedValue | Iterable[NeedValue]] | Iterable[tuple[str, NeedValue]]

_canonical_key = Vocabulary().key


def several(values: str | Iterable[str]) -> list[str]:
    """Turns one string or many into a list. A lone `str` would otherwise be taken letter by letter."""
    return [checked_text(value) for value in ([values] if isinstance(values, str) else values)]


def pairs(needs: Needs) -> Pairs:
    items = needs.items() if isinstance(needs, Mapping) else needs
    return [
        (checked_text(key), _text(key, value))
        for key, values in items
        for value in (values if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values])
    ]


def _text(key: str, value: object) -> str:
    if isinstance(value, str):
        return checked_text(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Integral | float | Decimal) and (number := Decimal(str(value))).is_finite():
        return f"{number:f}"  # The language has no exponents.
    raise BadRequest(f"the need '{clip(key)}' takes text or a number, not {clip(repr(value))}")


def platform(needs: Needs) -> re_pb.Platform:
    """Returns the needs sorted, as REAPI asks, so that the order of flags cannot change an action's digest."""
    message = re_pb.Platform()
    for key, value in sorted(set(pairs(needs))):
        message.properties.add(name=key, value=value)
    return message


def without(needs: Pairs, keys: Iterable[str]) -> Pairs:
    dropped = set(map(_canonical_key, keys))
    return [(key, value) for key, value in needs if _canonical_key(key) not in dropped]


def alternatives(needs: Pairs, wanted: str) -> list[str]:
    """Returns each value that is given for one key, with `a|b` taken apart."""
    found: list[str] = []
    for key, value in needs:
        if _canonical_key(key) == _canonical_key(wanted):
            is_literal = key in LITERAL_KEYS or value.startswith("=")
            # Anything else with a bar in it is malformed, and is left whole for the server to say so.
            is_list = not is_literal and all(_is_plain(part) for part in value.split("|"))
            found += value.split("|") if is_list else [value]
    return list(dict.fromkeys(found))


def _is_plain(value: str) -> bool:
    return bool(value) and value[0] not in "=<>!*" and "|" not in value and "&" not in value


def exactly(key: str, value: str) -> str:
    """Returns the need that asks for exactly this value, whatever characters are in it."""
    return value if key in LITERAL_KEYS or _is_plain(value) else "=" + value


def offered(bot: Bot, key: str) -> set[str]:
    """Returns the values that a bot, or its working devices, have for a need's key."""
    if not key.startswith("device:"):
        return values_in(bot.id, bot.properties, key)
    name, working = key.split(":", 2)[-1], (device for device in bot.devices if device.state.takes_work)
    return {value for device in working for value in values_in(device.handle, device.properties, name)}


def values_in(identity: str, properties: Properties, name: str) -> set[str]:
    """Returns the values that one bot or device has for a property."""
    if name == "id":
        return {identity}
    wanted = _canonical_key(name)
    return {value for has, values in properties.items() if _canonical_key(has) == wanted for value in values} - {"*"}

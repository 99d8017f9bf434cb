"""What to tell someone whose job fits no bot: near spellings, and everything that the fleet lacks."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import NamedTuple

from ...common.needs.clauses import ANY_OF, Clause, first_unmet
from ...common.needs.comparisons import format_amount
from ...common.needs.image_names import flag_for
from ...common.needs.language import Needs
from ...common.needs.masking import is_sensitive
from ...common.needs.vocabulary import DEVICE_PREFIX, ID, IMAGE, POOL, RESOURCE_PREFIX, SECRET
from ...common.text import clip
from .matching.fleet import Fleet
from .model import Bot
from .sight import Sight

# These keep an explanation quick however large the fleet is.
SPELLINGS_COMPARED_MAX = 2000
SPELLING_HINTS_MAX = 3
MISSING_DEVICES_COMPARED_MAX = 2000
MISSING_HINTS_MAX = 3


class _Lack(NamedTuple):
    """A need that no bot meets."""

    clause: Clause
    prefix: str  # `device:LABEL:`, or nothing for the host.
    values: Sequence[str]  # What bots have under its key.


def hints_for(fleet: Fleet, needs: Needs, sight: Sight) -> tuple[str, ...]:
    bots = [*fleet.bots.values(), *fleet.on_demand.values()]
    traits: Iterable[tuple[str, str]] = fleet.trait_counts
    if not all(sight.sees_bots_of(bot_class.instance) for bot_class in fleet.classes.values()):
        bots = [bot for bot in bots if sight.sees_bots_of(bot.instance)]
        distinct = {trait: None for bot in bots for trait in bot.offer.traits}
        traits = {(key, value): None for key, values in distinct for value in values}
    known: dict[str, list[str]] = {}
    for key, value in traits:
        known.setdefault(key, []).append(value)
    started = [bot for bot in bots if not bot.on_demand]
    known[ID] = [bot.id for bot in started]
    if needs.devices:
        known[DEVICE_PREFIX + ID] = [handle for bot in started for handle in bot.offer.devices]
    lacks = [*_lacks(needs, known), *_resource_lacks(bots, needs)]
    # A bot that pulls an image does not list it among its properties.
    runtimes = {bot.offer.runtime for bot in bots} if any(lack.clause.key == IMAGE for lack in lacks) else ()
    lacks = [lack for lack in lacks if not any(runtime.pulls(_image(lack.clause)) for runtime in runtimes)]
    pulls = pull_hints(lack.clause for lack in lacks)
    # A need that a missing device would meet is not misspelt.
    missing = dict(islice(_missing_devices(bots, needs, sight), MISSING_HINTS_MAX))
    if missing and not (lacks := [lack for lack in lacks if lack.prefix not in missing.values()]):
        return tuple(missing)
    spellings = list(islice((hint for lack in lacks for hint in _spellings(lack, known)), SPELLING_HINTS_MAX))
    if len(lacks) == 1 and (spellings or lacks[0].values):
        return (*missing, *spellings, *pulls)  # The rows of the explanation have said the rest.
    return (*missing, *spellings, *_inventory(lacks), *pulls)


def _missing_devices(bots: Sequence[Bot], needs: Needs, sight: Sight) -> Iterator[tuple[str, str]]:
    """Yields a hint for each missing device that would do for a label, with the prefix of that label's needs."""
    devices = ((bot, *one) for bot in bots if needs.devices and bot.holds for one in bot.holds.missing.items())
    for bot, handle, device in islice(devices, MISSING_DEVICES_COMPARED_MAX):
        for label, clauses in needs.devices if sight.sees_bots_of(device.instance) else ():
            if not first_unmet(clauses, device.properties):
                hint = f"{clip(handle)} would do for '{clip(label)}', but it is missing from {clip(bot.id)}"
                yield hint, f"{DEVICE_PREFIX}{label}:"


def pull_hints(clauses: Iterable[Clause]) -> tuple[str, ...]:
    return tuple(f"To pull the image, start a bot with {flag}" for one in clauses if (flag := flag_for(_image(one))))


def _image(clause: Clause) -> str:
    return clause.operands[0] if clause.key == IMAGE else ""


def _lacks(needs: Needs, known: dict[str, list[str]]) -> Iterator[_Lack]:
    wanted = [(clause, "") for clause in (*needs.host, *needs.identity)]
    wanted += [(clause, f"{DEVICE_PREFIX}{label}:") for label, clauses in needs.devices for clause in clauses]
    for clause, prefix in wanted:
        values = known.get((prefix and DEVICE_PREFIX) + clause.key, [])
        if not clause.accepts(frozenset()) and not clause.accepts(frozenset(values)):
            yield _Lack(clause, prefix, values)


def _resource_lacks(bots: Sequence[Bot], needs: Needs) -> Iterator[_Lack]:
    spellings = dict(needs.minimums)
    for key, wanted in needs.resources:
        largest = max((bot.offer.resources.get(key, -1) for bot in bots), default=-1)
        if largest < wanted and key not in needs.estimated:
            clause = Clause(key, ANY_OF, (), *spellings.get(key, (key, format_amount(wanted))))
            yield _Lack(clause, "", [format_amount(largest)] if largest >= 0 else [])


def _spellings(lack: _Lack, known: Iterable[str]) -> Iterator[str]:
    clause, prefix, values = lack
    key = clip(clause.spelled_key)
    if clause.key.startswith(RESOURCE_PREFIX) and clause.key != clause.spelled_key:
        return  # Another server's key is spelled as it should be.
    if not values:
        if prefix:
            keys = [one.removeprefix(DEVICE_PREFIX) for one in known if one.startswith(DEVICE_PREFIX)]
        else:
            keys = [one for one in known if not one.startswith(DEVICE_PREFIX)] + ["OSFamily", "ISA"]
        if (near := _nearest(clause.key, keys)) and prefix + near != clause.spelled_key:
            yield f"No bot has the key '{key}': did you mean '{clip(prefix + near)}'?"
    elif clause.sign == ANY_OF and not is_sensitive(key):
        for operand in clause.operands[:SPELLING_HINTS_MAX]:
            if near := _nearest(operand, values):
                yield f"No bot has {key}={clip(operand)}: did you mean {key}={clip(near)}?"


def _inventory(lacks: Sequence[_Lack]) -> Iterator[str]:
    """Names all that is lacking at once, so that one failed build is enough to learn it."""
    if unmet := [str(lack.clause) for lack in lacks if lack.values]:
        yield f"No bot has {_listed(unmet)}"
    if absent := [lack for lack in lacks if not lack.values]:
        keys = list(dict.fromkeys(f"'{clip(lack.clause.spelled_key)}'" for lack in absent))
        cures = "; ".join(dict.fromkeys(map(_cure, absent)))
        yield f"No bot has the key{'s' * (len(keys) > 1)} {_listed(keys)}: {cures}"


def _cure(lack: _Lack) -> str:
    key = lack.clause.key
    if lack.prefix:
        return "report devices with a bot's --device or --device-probe"
    if key == IMAGE:
        return "serve an image with a bot's --image or --image-wrapper, or claim it with -w container-image '*'"
    if key == SECRET:
        return "give a bot a secret with --secret NAME FILE"
    if key == POOL:
        return "start a bot with -w pool NAME"
    if key.startswith(RESOURCE_PREFIX):
        return f"start a bot with -w {clip(key)} AMOUNT"
    return "start a bot with -w KEY VALUE, or list the key under pass-through in the server's configuration"


def _listed(items: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lowered = {choice.lower()[:80]: choice for choice in islice(choices, SPELLINGS_COMPARED_MAX)}
    near = get_close_matches(word.lower()[:80], by_lowered, n=1, cutoff=0.65)
    return by_lowered[near[0]] if near else None

"""Reads what a bot says it has into a checked, immutable `Offer`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...common.errors import BadRequest
from ...common.limits import DEVICES_PER_BOT_MAX, MIB, NAME_CHARS_MAX, PROPERTIES_PER_BOT_MAX, SLOTS_MAX
from ...common.needs.clauses import NO_VALUES, WILDCARD, Properties, check_property
from ...common.needs.comparisons import AMOUNT_SCALE, amount
from ...common.needs.image_names import covers, parse_image_name, parse_prefix
from ...common.needs.language import Pair
from ...common.needs.vocabulary import DEVICE_PREFIX, ID, IMAGE, MEMORY, RESOURCE_PREFIX, SECRET, Vocabulary
from ...common.text import clip
from ...protos import dialect

Pairs = Sequence[tuple[str, str]]
DEFAULT_FUNCTION = "sha256"
# A bot that reports less memory than this counts it in some larger unit, as bare numbers.
MEMORY_BYTES_MIN = 256 * MIB


@dataclass(frozen=True, slots=True)
class Device:
    handle: str
    properties: Properties  # With the handle under `id`.
    kind: str  # Equal for devices that differ in their handle alone.
    fault: str  # Why the bot has taken it out of service, if it has.
    hardware_id: str = ""  # The same under any handle and on any host, if the bot knows one.


class Runtime(NamedTuple):
    """What decides whether a bot would run an action the way that its platform asks."""

    is_current: bool = False  # It takes the server's reading of the platform. Other bots read it by themselves.
    has_sandbox: bool = False
    counts_memory_in_bytes: bool = False
    served_images: frozenset[str] = frozenset()  # Those that it runs actions in, as opposed to only claiming them.
    # Images and secrets that it reports under an alias: our key and value, then its own.
    aliased: tuple[tuple[Pair, Pair], ...] = ()
    pulled_prefixes: frozenset[str] = frozenset()  # Its --pull-images.

    def serves(self, image: str) -> bool:
        return image in self.served_images or WILDCARD in self.served_images or self.pulls(image)

    def pulls(self, image: str) -> bool:
        return bool(self.pulled_prefixes) and covers(self.pulled_prefixes, parse_image_name(image))

    def spelling(self, key: str, value: str) -> Pair:
        """The name by which the bot knows an image or a secret."""
        aliased = dict(self.aliased)
        if key == IMAGE and self.serves(value):
            return aliased.get((key, value), (key, value)) if value in self.served_images else (key, value)
        return aliased.get((key, value)) or (aliased.get((key, WILDCARD), (key,))[0], value)


@dataclass(frozen=True, slots=True)
class Offer:
    host: Properties
    resources: Mapping[str, int]
    devices: Mapping[str, Device]  # The commonest kinds first, so that an undemanding job spares rare ones.
    slots: int
    functions: frozenset[str]
    forbids_network: bool
    holds_while_busy: bool
    carries_blobs: bool
    keeps_results: bool
    unhealthy_reason: str
    runtime: Runtime
    configs: Mapping[str, str]  # The last value of each.
    # What makes this bot rare or common: the host's properties, its resources' names, its devices' properties.
    traits: tuple[tuple[str, frozenset[str]], ...]
    equipment: tuple[object, ...]  # Equal for bots with the same resources and the same kinds of device.
    source: bytes  # The message that this was read from, for the engine to compare and store.
    warm: frozenset[str]  # See `placement/warmth.py`.

    @property
    def is_current(self) -> bool:
        return self.runtime.is_current

    def differs_only_in_warmth(self, other: "Offer") -> bool:
        return self.warm != other.warm and replace(self, warm=other.warm, source=other.source) == other


def parse_offer(
    host: Pairs,
    vocabulary: Vocabulary,
    devices: Sequence[tuple[str, Pairs]] = (),
    configs: Pairs = (),
    source: bytes = b"",
) -> Offer:
    if len(devices) > DEVICES_PER_BOT_MAX:
        raise BadRequest(f"the bot reports {len(devices):,} devices; the limit is {DEVICES_PER_BOT_MAX}")
    size = len(host) + len(configs) + sum(len(pairs) for _, pairs in devices)
    if size > PROPERTIES_PER_BOT_MAX:
        raise BadRequest(f"the bot reports {size:,} properties; the limit is {PROPERTIES_PER_BOT_MAX:,}")
    properties = _properties(host, vocabulary)
    properties.pop(ID, None)
    resources = {
        key: total
        for key in sorted(properties)
        if key.startswith(RESOURCE_PREFIX) and (total := _total(key, properties.pop(key))) is not None
    }
    settings = {key: value for key, value in configs if key != dialect.WARM}
    attached = _devices(devices, settings, vocabulary)
    served = [(IMAGE, name) for key, name in configs if key == dialect.SERVED_IMAGE]
    return Offer(
        host=properties,
        resources=resources,
        devices=attached,
        slots=_slots(settings.get(dialect.CAPACITY, "1")),
        functions=frozenset({DEFAULT_FUNCTION, *(v.lower() for k, v in configs if k == dialect.DIGEST_FUNCTION)}),
        forbids_network=dialect.NETWORK_FORBIDDEN in properties.get(dialect.NETWORK, NO_VALUES),
        holds_while_busy=settings.get(dialect.HOLD_WHILE_BUSY) == "true",
        carries_blobs=settings.get(dialect.CARRY_BLOBS) == "true",
        keeps_results=settings.get(dialect.KEEPS_RESULTS) == "true",
        unhealthy_reason=clip(settings.get(dialect.UNHEALTHY_REASON, ""), 500),
        runtime=Runtime(
            is_current=dialect.REVISION in settings,
            has_sandbox=settings.get(dialect.SANDBOX, "none") != "none",
            counts_memory_in_bytes=resources.get(MEMORY, 0) >= MEMORY_BYTES_MIN * AMOUNT_SCALE,
            served_images=frozenset(vocabulary.value(IMAGE, name) for _, name in served),
            aliased=_aliased(host, served, vocabulary),
            pulled_prefixes=frozenset(parse_prefix(text) for key, text in configs if key == dialect.PULLS_IMAGES),
        ),
        configs=settings,
        traits=_traits(properties, resources, attached.values()),
        equipment=(*resources.items(), *(device.kind for device in attached.values())),
        source=source,
        warm=frozenset(value for key, value in configs if key == dialect.WARM),
    )


def _properties(pairs: Pairs, vocabulary: Vocabulary) -> dict[str, frozenset[str]]:
    values: dict[str, set[str]] = {}
    for spelling, value in pairs:
        check_property(spelling, value)
        key = vocabulary.key(spelling)
        values.setdefault(key, set()).add(vocabulary.value(key, value))
    return {key: frozenset(values[key]) for key in sorted(values)}


def _aliased(host: Pairs, served: Pairs, vocabulary: Vocabulary) -> tuple[tuple[Pair, Pair], ...]:
    spellings: dict[Pair, Pair] = {}
    # The name under which an image is served comes last, so that it wins over one under which it is only claimed.
    for pairs in (host, served):
        for spelled in pairs:
            if (key := vocabulary.key(spelled[0])) in (IMAGE, SECRET):
                ours = (key, vocabulary.value(key, spelled[1]))
                spellings[ours] = ours if ours in pairs else spelled
    return tuple(sorted((ours, spelled) for ours, spelled in spellings.items() if ours != spelled))


def _total(key: str, values: frozenset[str]) -> int | None:
    """None for `*`, which offers no amount of a resource."""
    totals = []
    for value in values - {"*"}:
        if (total := amount(value)) is None:
            raise BadRequest(f"the bot's {clip(key)}={clip(value)} is not an amount such as 4, 0.5 or 8GiB")
        totals.append(total)
    return max(totals, default=None)


def _slots(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9 and int(text) <= SLOTS_MAX):
        raise BadRequest(f"the bot's capacity '{clip(text)}' is not a whole number up to {SLOTS_MAX}")
    return int(text)


def _devices(
    reported: Sequence[tuple[str, Pairs]], configs: Mapping[str, str], vocabulary: Vocabulary
) -> dict[str, Device]:
    devices: dict[str, Device] = {}
    for handle, pairs in reported:
        if not handle or len(handle) > NAME_CHARS_MAX:
            raise BadRequest(f"a device's handle has 1 to {NAME_CHARS_MAX} characters, unlike '{clip(handle)}'")
        if handle in devices:
            raise BadRequest(f"the bot reports two devices with the handle '{clip(handle)}'")
        properties = _properties(pairs, vocabulary)
        properties.pop(ID, None)
        faults = properties.pop(dialect.OUT_OF_SERVICE, None)
        kind = repr([(key, sorted(values)) for key, values in properties.items()])
        fault = "" if faults is None else clip(max(faults), 500) or "out of service"
        if len(hardware_id := configs.get(dialect.HARDWARE_ID_OF + handle, "")) > NAME_CHARS_MAX:
            raise BadRequest(f"the hardware id of the device '{clip(handle)}' is over {NAME_CHARS_MAX} characters")
        devices[handle] = Device(handle, properties | {ID: frozenset({handle})}, kind, fault, hardware_id)
    kinds = Counter(device.kind for device in devices.values())
    return dict(sorted(devices.items(), key=lambda item: -kinds[item[1].kind]))


def _traits(
    host: Properties, resources: Iterable[str], devices: Iterable[Device]
) -> tuple[tuple[str, frozenset[str]], ...]:
    present = frozenset({""})
    traits = {**host, **dict.fromkeys(resources, present)}
    traits.pop(dialect.NETWORK, None)  # Forbidding something does not make a bot rare.
    for device in devices:
        traits[DEVICE_PREFIX] = present
        for key, values in device.properties.items():
            if key != ID:
                traits[DEVICE_PREFIX + key] = traits.get(DEVICE_PREFIX + key, NO_VALUES) | values
    return tuple(traits.items())

"""Reads the optional configuration file. `docs/configuration.md` describes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.errors import BadRequest
from ...common.limits import MIB, NAME_CHARS_MAX, SLOTS_MAX
from ...common.needs.clauses import check_property
from ...common.needs.language import parse_needs
from ...common.needs.vocabulary import DEVICE_PREFIX, ID, LITERAL_KEYS, POOL, RESOURCE_PREFIX, Vocabulary
from ...common.toml_file import Node, read_toml
from ...common.units import parse_duration, parse_size
from ...protos import dialect
from ...storage.digests import FUNCTION_NAMES
from ...storage.resource_names import check_instance_name
from ..engine import OnDemand, Policy, UserLimits, parse_offer
from .scaling import SCALING_KEYS, scaling_fields

if TYPE_CHECKING:
    from ..access.trust import Trust

Pairs = list[tuple[str, str]]
COUNT_MAX = 100_000_000

_TRUST_SECTIONS = ("jwt", "certificates", "tokens")
_SECTIONS = (
    "pass-through",
    "foreign-keys",
    "aliases",
    "presets",
    "preset-instances",
    "on-demand",
    "scheduling",
    "reservations",
    "storage",
    "users",
    *_TRUST_SECTIONS,
)
# Key in [scheduling]: the policy's field, and its range.
_SCHEDULING = {
    "attempts": ("attempts", 1, 100),
    "quarantine-after": ("quarantine_strikes", 0, 1000),
    "queue-length": ("jobs_max", 1, COUNT_MAX),
}
_ON_DEMAND = ("properties", "devices", "instance", "slots", "pull-images", "sandbox", *SCALING_KEYS)
_EVERY_USER = "*"


@dataclass(frozen=True)
class Config:
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    presets: Mapping[str, Pairs] = field(default_factory=dict)
    preset_instances: Mapping[str, list[str]] = field(default_factory=dict)
    on_demand: Mapping[str, OnDemand] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)  # Its timeouts come from flags.
    trust: "Trust | None" = None
    max_action_cache: int | None = None
    max_history: int | None = None
    # The rest of the file, as it was parsed. While this stays the same, a reload can leave the engine alone.
    engine_sections: str = "{}"


def read_config(path: Path) -> Config:
    sections = read_toml(path).table(_SECTIONS)

    def table(name: str) -> dict[str, Node]:
        return sections[name].table() if name in sections else {}

    vocabulary = _vocabulary(sections)
    sizes = sections["storage"].table(("max-action-cache", "max-history")) if "storage" in sections else {}
    return Config(
        vocabulary=vocabulary,
        presets={_name(name, node): _preset(node, vocabulary) for name, node in table("presets").items()},
        preset_instances=_preset_instances(table("preset-instances"), table("presets")),
        on_demand={_name(name, node): _on_demand(name, node, vocabulary) for name, node in table("on-demand").items()},
        policy=_policy(sections.get("scheduling"), sections.get("reservations"), table("users")),
        trust=_trust(*map(sections.get, _TRUST_SECTIONS)),
        max_action_cache=_size(sizes.get("max-action-cache")),
        max_history=_size(sizes.get("max-history")),
        engine_sections=repr({name: node.value for name, node in sections.items() if name not in _TRUST_SECTIONS}),
    )


def _trust(jwt: Node | None, certificates: Node | None, tokens: Node | None) -> "Trust | None":
    if not (jwt or certificates or tokens):
        return None
    from ..access.trust import read_trust

    return read_trust(jwt, certificates, tokens)


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise node.error(str(error)) from None


def _size(node: Node | None) -> int | None:
    if node is None:
        return None
    with _blaming(node):
        size = parse_size(node.text())
    if size < MIB:
        raise node.error("it has to be at least 1MiB")
    return size


def _name(name: str, node: Node) -> str:
    if not 0 < len(name) <= NAME_CHARS_MAX:
        raise node.error(f"a name has 1 to {NAME_CHARS_MAX} characters")
    return name


def _ordinary_key(key: str, node: Node) -> str:
    if not key:
        raise node.error("a key cannot be empty")
    with _blaming(node):
        check_property(key, "")
    if key == ID or key.startswith((RESOURCE_PREFIX, DEVICE_PREFIX)):
        raise node.error(f"'{key}' has a meaning of its own, which cannot be changed")
    return key


def _vocabulary(sections: Mapping[str, Node]) -> Vocabulary:
    listed = sections["pass-through"].items() if "pass-through" in sections else []
    aliases = sections["aliases"].table(("keys", "values")) if "aliases" in sections else {}
    by_alias = aliases["keys"].table() if "keys" in aliases else {}
    keys = {_ordinary_key(alias, node): _ordinary_key(node.text(), node) for alias, node in by_alias.items()}
    for alias, key in keys.items():
        if key in keys:
            raise by_alias[alias].error(f"'{key}' is itself an alias: name the key that it stands for")
        if alias in (POOL, "os", "isa", *LITERAL_KEYS):
            raise by_alias[alias].error(f"'{alias}' is built in: write the new spelling on the left")
    values = {
        _ordinary_key(key, table): {alias: node.text() for alias, node in table.table().items()}
        for key, table in (aliases["values"].table() if "values" in aliases else {}).items()
    }
    reads_foreign_keys = sections["foreign-keys"].flag() if "foreign-keys" in sections else True
    passed = [_ordinary_key(node.text(), node) for node in listed]
    return Vocabulary(passed, keys, values, reads_foreign_keys=reads_foreign_keys)


def _pairs(table: Node) -> Iterator[tuple[str, str, Node]]:
    """A list repeats its key. A fraction has to be quoted, or version 15.10 would turn into 15.1."""
    for key, value in table.table().items():
        for node in value.items() if isinstance(value.value, list) else [value]:
            yield key, str(node.value).lower() if isinstance(node.value, int) else node.text(), node


def _preset(table: Node, vocabulary: Vocabulary) -> Pairs:
    needs = []
    for key, value, node in _pairs(table):
        needs.append((key, value))
        with _blaming(node):
            parse_needs(needs[-1:], vocabulary)
    with _blaming(table):
        parse_needs(needs, vocabulary)
    return needs


def _preset_instances(given: Mapping[str, Node], presets: Mapping[str, Node]) -> dict[str, list[str]]:
    for name, listed in given.items():
        if name not in presets:
            raise listed.error("there is no such preset")
        for node in listed.items():
            instance = node.text()
            with _blaming(node):
                check_instance_name(instance)
    return {name: [node.text() for node in listed.items()] for name, listed in given.items()}


def _on_demand(name: str, table: Node, vocabulary: Vocabulary) -> OnDemand:
    def pairs(node: Node) -> Pairs:
        return [(key, value) for key, value, _ in _pairs(node)]

    given = table.table(_ON_DEMAND)
    instance = given["instance"].text() if "instance" in given else ""
    host = pairs(given["properties"]) if "properties" in given else []
    devices = [(handle, pairs(node)) for handle, node in given["devices"].table().items()] if "devices" in given else []
    configs = [(dialect.CAPACITY, str(given["slots"].number(1, SLOTS_MAX) if "slots" in given else 1))]
    configs += [(dialect.DIGEST_FUNCTION, function) for function in FUNCTION_NAMES.values()]
    configs += [(dialect.REVISION, dialect.CURRENT_REVISION)]
    if "sandbox" in given and given["sandbox"].flag():
        configs += [(dialect.SANDBOX, "bwrap")]
    if "pull-images" in given:
        configs += [(dialect.PULLS_IMAGES, node.text()) for node in given["pull-images"].items()]
    with _blaming(table):
        check_instance_name(instance)
        offer = parse_offer(host, vocabulary, devices, configs)
    return OnDemand(instance, offer, **scaling_fields(name, table, given))


def _user_limits(table: Node, default: UserLimits) -> UserLimits:
    given = {key: node.number(1, COUNT_MAX) for key, node in table.table(("running", "queued")).items()}
    return UserLimits(given.get("running", default.running), given.get("queued", default.queued))


def _reservations(section: Node | None) -> dict[str, Any]:
    given, fields = section.table(("client-devices", "client-duration")) if section else {}, dict[str, Any]()
    if node := given.get("client-devices"):
        fields["client_devices"] = node.number(0, 10_000)
    if node := given.get("client-duration"):
        with _blaming(node):
            fields["client_reservation_seconds"] = parse_duration(node.text())
    return fields


def _policy(scheduling: Node | None, reservations: Node | None, users: Mapping[str, Node]) -> Policy:
    given = scheduling.table(_SCHEDULING) if scheduling else {}
    numbers: dict[str, Any] = {_SCHEDULING[key][0]: node.number(*_SCHEDULING[key][1:]) for key, node in given.items()}
    default = _user_limits(users[_EVERY_USER], UserLimits()) if _EVERY_USER in users else UserLimits()
    named = {name: _user_limits(node, default) for name, node in users.items() if name != _EVERY_USER}
    return Policy(default_user=default, users=named, **numbers, **_reservations(reservations))

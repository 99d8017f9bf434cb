"""The requirement language: from a job's platform properties to checked, hashable `Needs`."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...common.errors import BadRequest
from ...common.limits import KEY_CHARS_MAX, NEEDS_PER_JOB_MAX, VALUE_CHARS_MAX
from ...common.text import clip
from ...protos.dialect import wants_network
from .comparisons import OPERATORS, amount, compares, is_comparable
from .vocabulary import ANY_OF_SPELLINGS, DEVICE_PREFIX, ID, LITERAL_KEYS, RESOURCE_PREFIX, Vocabulary

Properties = Mapping[str, frozenset[str]]

DEVICES_PER_JOB_MAX = 64
ANY_OF, NOT, PRESENT = "|", "!", "*"
WILDCARD = "*"

_is_label = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
_FORMS = "write VALUE, a|b, a&b, >=15.2, !VALUE or *, one kind at a time; a leading = makes the rest literal"


class Clause(NamedTuple):
    """One test of one key."""

    key: str
    sign: str  # ANY_OF, NOT, PRESENT or a comparison.
    operands: tuple[str, ...]  # Sorted.
    # As the job wrote them, for explanations.
    spelled_key: str
    spelled_value: str

    def accepts(self, values: frozenset[str]) -> bool:
        if self.sign == NOT:
            return self.operands[0] not in values
        if self.sign == PRESENT:
            return bool(values)
        if WILDCARD in values and self.key != ID:
            return True
        if self.sign == ANY_OF:
            operands = self.operands
            if len(operands) > 64:  # A job may name thousands of bots.
                return any(operands[bisect_right(operands, value) - 1] == value for value in values)
            return not values.isdisjoint(operands)
        return any(compares(value, self.sign, self.operands[0]) for value in values)

    def __str__(self) -> str:
        return f"{clip(self.spelled_key)}={clip(self.spelled_value, 160)}"


class Needs(NamedTuple):
    """Everything is sorted, so that the order in which a job lists its needs makes no new shape."""

    host: tuple[Clause, ...] = ()
    identity: tuple[Clause, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    devices: tuple[tuple[str, tuple[Clause, ...]], ...] = ()
    network: bool = False

    def on_bots(self, ids: Sequence[str]) -> "Needs":
        """These needs, on any one of those bots."""
        named = Clause(ID, ANY_OF, tuple(sorted(set(ids))), ID, "|".join(ids))
        return self._replace(identity=_identity([*self.identity, named]))


def _identity(clauses: Iterable[Clause]) -> tuple[Clause, ...]:
    """Those that name bots come first, since they rule out nearly all."""
    return tuple(sorted((clause for clause in clauses if clause.key == ID), key=lambda clause: clause.sign != ANY_OF))


NO_VALUES: frozenset[str] = frozenset()


def first_unmet(clauses: Iterable[Clause], properties: Properties) -> Clause | None:
    for clause in clauses:
        if not clause.accepts(properties.get(clause.key, NO_VALUES)):
            return clause
    return None


def parse_needs(pairs: Sequence[tuple[str, str]], vocabulary: Vocabulary) -> Needs:
    if len(pairs) > NEEDS_PER_JOB_MAX:
        raise BadRequest(f"the job has {len(pairs):,} platform properties; the limit is {NEEDS_PER_JOB_MAX}")
    host: list[tuple[str, str]] = []
    resources: dict[str, int] = {}
    devices: dict[str, list[tuple[str, str]]] = {}
    network = False
    for spelling, value in pairs:
        check_property(spelling, value)
        key = vocabulary.key(spelling)
        if spelling in vocabulary.pass_through or key in vocabulary.pass_through:
            network = network or wants_network(key, value)
        elif key.startswith(RESOURCE_PREFIX):
            _add_resource(resources, key, value)
        elif key.startswith(DEVICE_PREFIX):
            label, _, device_key = key.removeprefix(DEVICE_PREFIX).partition(":")
            if not (_is_label(label) and device_key):
                raise _malformed(spelling, value, "write device:LABEL:KEY, with letters, digits, - or _ in LABEL")
            devices.setdefault(label, []).append((device_key, value))
        else:
            host.append((spelling, value))
    _check_labels(devices)
    clauses = _clauses(host, vocabulary)
    return Needs(
        host=tuple(clause for clause in clauses if clause.key != ID),
        identity=_identity(clauses),
        resources=tuple(sorted(item for item in resources.items() if item[1])),
        devices=tuple(
            (label, _clauses(devices[label], vocabulary, f"{DEVICE_PREFIX}{label}:")) for label in sorted(devices)
        ),
        network=network,
    )


def check_property(key: str, value: str) -> None:
    """The limits that a job's and a bot's properties share."""
    if not key:
        raise BadRequest(f"the property with value '{clip(value)}' has an empty key")
    if len(key) > KEY_CHARS_MAX:
        raise BadRequest(f"the key '{clip(key)}' is over {KEY_CHARS_MAX} characters")
    if len(value) > VALUE_CHARS_MAX:
        raise BadRequest(f"the value of '{clip(key)}' is over {VALUE_CHARS_MAX} characters")


def _malformed(key: str, value: str, expected: str) -> BadRequest:
    return BadRequest(f"malformed need {clip(key)}={clip(value)}: {expected}")


def _add_resource(resources: dict[str, int], key: str, value: str) -> None:
    wanted = amount(value)
    if key == RESOURCE_PREFIX or wanted is None:
        raise _malformed(key, value, "write resources:NAME with an amount, such as 4, 0.5 or 8GiB")
    if resources.setdefault(key, wanted) != wanted:
        raise _malformed(key, value, "give one amount for each resource")


def _check_labels(labels: Mapping[str, object]) -> None:
    if len(labels) > DEVICES_PER_JOB_MAX:
        raise BadRequest(f"the job asks for {len(labels)} devices; the limit is {DEVICES_PER_JOB_MAX}")
    by_variable: dict[str, str] = {}
    for label in labels:
        variable = label.upper().replace("-", "_")
        if (other := by_variable.setdefault(variable, label)) != label:
            raise BadRequest(
                f"device:{other} and device:{label} would share MATCHYARD_DEVICE_{variable}: rename one label"
            )


def _clauses(pairs: Iterable[tuple[str, str]], vocabulary: Vocabulary, prefix: str = "") -> tuple[Clause, ...]:
    clauses: set[Clause] = set()
    alternatives: dict[str, set[str]] = {}

    def add(spelling: str, sign: str, operands: Sequence[str]) -> None:
        key = vocabulary.key(spelling)
        text = "|".join(operands) if sign == ANY_OF else sign + "".join(operands)
        if sign in (ANY_OF, NOT):
            operands = sorted({vocabulary.value(key, operand) for operand in operands})
        clauses.add(Clause(key, sign, tuple(operands), prefix + spelling, text))

    for spelling, value in pairs:
        literal = vocabulary.key(spelling) in LITERAL_KEYS
        tests = [(ANY_OF, [value])] if literal else _tests(prefix + spelling, value)
        if spelling in ANY_OF_SPELLINGS and len(tests) == 1 and tests[0][0] == ANY_OF:
            alternatives.setdefault(spelling, set()).update(tests[0][1])
            continue
        for sign, operands in tests:
            add(spelling, sign, operands)
    for spelling, values in alternatives.items():
        add(spelling, ANY_OF, sorted(values))
    # The operating system first: of several unmet needs, it is the one to tell a user about.
    return tuple(sorted(clauses, key=lambda clause: (clause.key != "os", clause)))


def _tests(key: str, value: str) -> list[tuple[str, list[str]]]:
    """One value as signs with their operands, all of which have to hold."""
    if value.startswith("="):
        return [(ANY_OF, [value[1:]])]
    if value == WILDCARD:
        return [(PRESENT, [])]
    for sign in OPERATORS:
        if value.startswith(sign):
            bound = value.removeprefix(sign).strip()
            if not is_comparable(bound):
                raise _malformed(key, value, f"after {sign} write one version (15.2) or one quantity (2GiB)")
            return [(sign, [bound])]
    if value.startswith(NOT):
        sign, parts = NOT, [value[1:]]
    elif "|" in value or "&" in value:
        sign, parts = ANY_OF, [part.strip() for part in value.split("|" if "|" in value else "&")]
    else:
        return [(ANY_OF, [value])]
    if any(not part or part == WILDCARD or part[0] in "!<>=" or "|" in part or "&" in part for part in parts):
        raise _malformed(key, value, _FORMS)
    return [(sign, [part]) for part in parts] if "&" in value else [(sign, parts)]

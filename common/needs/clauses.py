"""Reads the operators of the requirement language, and turns a key's value into tests that a bot has to pass."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import BadRequest
from ..limits import KEY_CHARS_MAX, VALUE_CHARS_MAX
from ..text import clip
from .comparisons import OPERATORS, compares, is_comparable
from .masking import masked
from .vocabulary import ANY_OF_SPELLINGS, ID, LITERAL_KEYS, Vocabulary

Properties = Mapping[str, frozenset[str]]

ANY_OF, NOT, PRESENT = "|", "!", "*"
WILDCARD = "*"
NO_VALUES: frozenset[str] = frozenset()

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


def first_unmet(clauses: Iterable[Clause], properties: Properties) -> Clause | None:
    for clause in clauses:
        if not clause.accepts(properties.get(clause.key, NO_VALUES)):
            return clause
    return None


def check_property(key: str, value: str) -> None:
    """Checks the limits that a job's and a bot's properties share."""
    if not key:
        raise BadRequest(f"the property with value '{clip(value)}' has an empty key")
    if len(key) > KEY_CHARS_MAX:
        raise BadRequest(f"the key '{clip(key)}' is over {KEY_CHARS_MAX} characters")
    if len(value) > VALUE_CHARS_MAX:
        raise BadRequest(f"the value of '{clip(key)}' is over {VALUE_CHARS_MAX} characters")


def malformed(key: str, value: str, expected: str) -> BadRequest:
    return BadRequest(f"malformed need {clip(key)}={clip(masked(key, value))}: {expected}")


def read_clauses(pairs: Iterable[tuple[str, str]], vocabulary: Vocabulary, prefix: str = "") -> tuple[Clause, ...]:
    clauses: set[Clause] = set()
    alternatives: dict[str, set[str]] = {}

    def add(spelling: str, sign: str, operands: Sequence[str]) -> None:
        key = vocabulary.key(spelling)
        text = "|".join(operands) if sign == ANY_OF else sign + "".join(operands)
        if sign in (ANY_OF, NOT):
            operands = sorted({vocabulary.value(key, operand) for operand in operands})
        clauses.add(Clause(key, sign, tuple(operands), prefix + spelling, masked(spelling, text)))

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
    # The operating system comes first, because of several unmet needs it is the one to tell a user about.
    return tuple(sorted(clauses, key=lambda clause: (clause.key != "os", clause)))


def _tests(key: str, value: str) -> list[tuple[str, list[str]]]:
    """Splits one value into signs with their operands. All of these tests have to hold."""
    if value.startswith("="):
        return [(ANY_OF, [value[1:]])]
    if value == WILDCARD:
        return [(PRESENT, [])]
    for sign in OPERATORS:
        if value.startswith(sign):
            bound = value.removeprefix(sign).strip()
            if not is_comparable(bound):
                raise malformed(key, value, f"after {sign} write one version (15.2) or one quantity (2GiB)")
            return [(sign, [bound])]
    if value.startswith(NOT):
        sign, parts = NOT, [value[1:]]
    elif "|" in value or "&" in value:
        sign, parts = ANY_OF, [part.strip() for part in value.split("|" if "|" in value else "&")]
    else:
        return [(ANY_OF, [value])]
    if any(not part or part == WILDCARD or part[0] in "!<>=" or "|" in part or "&" in part for part in parts):
        raise malformed(key, value, _FORMS)
    return [(sign, [part]) for part in parts] if "&" in value else [(sign, parts)]

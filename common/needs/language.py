"""Reads a job's platform properties into checked, hashable `Needs`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..errors import BadRequest
from ..limits import NEEDS_PER_JOB_MAX
from .clauses import ANY_OF, Clause, check_property, malformed, read_clauses
from .comparisons import amount
from .other_servers_keys import DEFAULT_POOL, NO_IMAGE, Translation, note, translator
from .run_settings import ORIGINAL_KEYS, SANDBOX_KEYS, USER, lacks_unit, read_run_settings, secret_names
from .vocabulary import DEVICE_PREFIX, GRACE, ID, MEMORY, RESOURCE_PREFIX, SECRET, Vocabulary

Pair = tuple[str, str]
# A key that some bot reports, or one of its values. A farm that routes on it gets it matched and not translated.
Route = tuple[str, str | None]

DEVICES_PER_JOB_MAX = 64

_is_label = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch


class Setting(NamedTuple):
    """A property that the bot acts on, in Matchyard's own words and as the job wrote it."""

    key: str
    value: str
    spelled_key: str
    spelled_value: str

    @property
    def is_new(self) -> bool:
        """Whether a bot that reads the action's platform by itself would miss it."""
        return self.key not in ORIGINAL_KEYS or self.key != self.spelled_key

    @property
    def needs_sandbox(self) -> bool:
        return self.key in SANDBOX_KEYS


class Foreign(NamedTuple):
    """What it takes to read a platform with other servers' keys again, once the fleet has changed."""

    pairs: tuple[Pair, ...]
    vocabulary: Vocabulary
    routes: frozenset[Route]  # Those that would change its reading.
    routed: frozenset[Route]  # Those of them that this reading follows.
    fault: str  # Why a value could not be translated. It is matched as it stands, if the job is let in at all.


class Needs(NamedTuple):
    """Everything is sorted, so that the order in which a job lists its needs makes no new shape."""

    host: tuple[Clause, ...] = ()
    identity: tuple[Clause, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    devices: tuple[tuple[str, tuple[Clause, ...]], ...] = ()
    network: bool = False
    estimated: tuple[str, ...] = ()  # The resources whose amounts are only estimates.
    minimums: tuple[tuple[str, Pair], ...] = ()  # Resources that another server's key asked for, with that property.
    is_oversized: bool = False  # Its estimates were above every bot, so it takes a whole bot instead.
    bare_memory: str = ""  # An amount of memory that has no unit and is too small to be bytes.
    settings: tuple[Setting, ...] = ()
    notes: tuple[str, ...] = ()  # What became of each of other servers' keys.
    foreign: Foreign | None = None

    @property
    def has_estimates(self) -> bool:
        return bool(self.estimated) or self.is_oversized

    def on_bots(self, ids: Sequence[str]) -> "Needs":
        """These needs, on any one of those bots."""
        named = Clause(ID, ANY_OF, tuple(sorted(set(ids))), ID, "|".join(ids))
        return self._replace(identity=_identity([*self.identity, named]))

    def routed_by(self, routes: frozenset[Route]) -> "Needs":
        """The same platform, as read in a fleet that has these routes."""
        assert self.foreign
        return _parse_again(self.foreign.pairs, self.foreign.vocabulary, routes)._replace(identity=self.identity)

    def without_estimates(self) -> "Needs":
        stated = tuple(resource for resource in self.resources if resource[0] not in self.estimated)
        notes = (*self.notes, "the estimate is above every bot, so the job takes a whole bot")
        return self._replace(resources=stated, estimated=(), notes=notes)


def parse_needs(pairs: Sequence[Pair], vocabulary: Vocabulary, routes: frozenset[Route] = frozenset()) -> Needs:
    if len(pairs) > NEEDS_PER_JOB_MAX:
        raise BadRequest(f"the job has {len(pairs):,} platform properties; the limit is {NEEDS_PER_JOB_MAX}")
    reader = _Reader(vocabulary, routes)
    for spelling, value in sorted(set(pairs)):
        check_property(spelling, value)
        reader.add(spelling, value)
    return reader.needs()


_parse_again = lru_cache(maxsize=2048)(parse_needs)


class _Reader:
    """Sorts one platform's properties by what they ask for."""

    def __init__(self, vocabulary: Vocabulary, routes: frozenset[Route]) -> None:
        self._vocabulary, self._routes = vocabulary, routes
        self._host: list[Pair] = []
        self._resources: dict[str, int] = {}
        self._devices: dict[str, list[Pair]] = {}
        self._settings: list[Setting] = []
        self._translations: list[Translation] = []
        self._minimums: dict[str, Pair] = {}
        self._notes: list[str] = []
        self._significant: list[Pair] = []  # Without those that only pass through, which would multiply shapes.
        self._possible_routes: set[Route] = set()
        self._fault = ""

    def add(self, spelling: str, value: str) -> None:
        key, passed = self._vocabulary.key(spelling), self._vocabulary.pass_through
        if not value:
            if key == ID or key.startswith(DEVICE_PREFIX):
                raise malformed(spelling, value, "give it a value, or leave the key out")
            if spelling in ("unixUID", "unixGID"):
                self._add_setting(key, value, spelling, value)  # An older bot would refuse it.
        elif spelling in passed or key in passed:
            if self._add_setting(key, value, spelling, value):
                self._significant.append((spelling, value))
        else:
            self._significant.append((spelling, value))
            if not self._add_foreign(spelling, value):
                self._add_need(spelling, value)
                self._add_setting(key, value, spelling, value)

    def _add_need(self, spelling: str, value: str) -> None:
        key = self._vocabulary.key(spelling)
        if key.startswith(RESOURCE_PREFIX):
            wanted = amount(value)
            if key == RESOURCE_PREFIX or wanted is None:
                raise malformed(key, value, "write resources:NAME with an amount, such as 4, 0.5 or 8GiB")
            if self._resources.setdefault(key, wanted) != wanted:
                raise malformed(key, value, "give one amount for each resource")
        elif key.startswith(DEVICE_PREFIX):
            label, _, device_key = key.removeprefix(DEVICE_PREFIX).partition(":")
            if not (_is_label(label) and device_key):
                raise malformed(spelling, value, "write device:LABEL:KEY, with letters, digits, - or _ in LABEL")
            self._devices.setdefault(label, []).append((device_key, value))
        else:
            self._host.append((spelling, value))

    def _add_setting(self, key: str, value: str, spelled_key: str, spelled_value: str) -> bool:
        """Returns whether the key is one that every bot acts on."""
        if key == SECRET:
            self._settings += [
                Setting(key, self._vocabulary.value(key, name), spelled_key, name) for name in secret_names(value)
            ]
        elif key in ORIGINAL_KEYS:
            self._settings.append(Setting(key, self._vocabulary.value(key, value), spelled_key, spelled_value))
        return key in ORIGINAL_KEYS

    def _add_foreign(self, spelling: str, value: str) -> bool:
        """Returns whether the property was another server's, and has been dealt with."""
        vocabulary = self._vocabulary
        if not (vocabulary.reads_foreign_keys or spelling == GRACE):  # Our own `--grace` sends that one.
            return False
        if (spelling.lower(), value) == NO_IMAGE and not self._is_routed(NO_IMAGE):
            self._notes.append(note(spelling, value, "asks for no image"))
            return True
        translate = None if vocabulary.has_meaning(spelling) else translator(spelling)
        if translate is None:
            return False
        if self._is_routed((spelling, None)):
            self._notes.append(note(spelling, value, "is matched as it stands, because a bot reports that key"))
            return False
        try:
            translation = translate(value.strip())
        except BadRequest as error:
            self._fault = self._fault or str(malformed(spelling, value, str(error)))
            return False
        if translation.needs == (DEFAULT_POOL,) and not self._is_routed(DEFAULT_POOL):
            translation = Translation("asks for no pool")
        self._translations.append(translation)
        self._minimums |= {key: (spelling, value) for key, _ in translation.minimums}
        self._notes.append(note(spelling, value, translation.meaning))
        for need in translation.needs:
            self._add_need(*need)
            self._add_setting(*need, spelling, value)
        self._settings += [Setting(*setting, spelling, value) for setting in translation.settings]
        return True

    def _is_routed(self, route: Route) -> bool:
        self._possible_routes.add(route)
        return route in self._routes

    def needs(self) -> Needs:
        vocabulary, devices = self._vocabulary, self._devices
        _check_labels(devices)
        clauses = read_clauses(self._host, vocabulary)
        # The last of each key counts, and dockerRunAsRoot overrules dockerUser.
        settings = sorted(self._settings, key=lambda one: (one.key, (one.key, one.value) == (USER, "root")))
        run = read_run_settings((one.key, one.value) for one in settings if one.value)
        stated, estimates = self._amounts()
        routes = frozenset(self._possible_routes)
        foreign = Foreign(tuple(self._significant), vocabulary, routes, routes & self._routes, self._fault)
        return Needs(
            host=tuple(clause for clause in clauses if clause.key != ID),
            identity=_identity(clauses),
            resources=tuple(sorted(item for item in (estimates | stated).items() if item[1])),
            devices=tuple(
                (label, read_clauses(devices[label], vocabulary, f"{DEVICE_PREFIX}{label}:"))
                for label in sorted(devices)
            ),
            network=run.network,
            estimated=tuple(sorted(key for key, value in estimates.items() if value and key not in stated)),
            minimums=tuple(self._minimums.items()),
            bare_memory=next((one.value for one in settings if one.key == MEMORY and lacks_unit(one.value)), ""),
            settings=tuple(settings),
            notes=tuple(self._notes),
            foreign=foreign if foreign.routes else None,
        )

    def _amounts(self) -> tuple[dict[str, int], dict[str, int]]:
        """What the job needs of each resource, and what it only estimates."""
        stated, estimates = dict(self._resources), dict[str, int]()
        for translation in self._translations:
            for key, minimum in translation.minimums:
                if minimum:
                    stated[key] = max(minimum, stated.get(key, 0))
            estimates = dict(translation.default_estimates) | estimates | dict(translation.estimates)
        return stated, estimates


def _identity(clauses: Iterable[Clause]) -> tuple[Clause, ...]:
    """Those that name bots come first, since they rule out nearly all."""
    return tuple(sorted((clause for clause in clauses if clause.key == ID), key=lambda clause: clause.sign != ANY_OF))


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

"""Works out the jobs of a sweep: one for each value of some needs and of some environment variables."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ..common.errors import BadRequest, NotReady
from ..common.limits import JOBS_PER_REQUEST_MAX, LABEL_CHARS_MAX
from ..common.needs.masking import masked
from ..common.needs.vocabulary import LITERAL_KEYS
from ..common.text import clip
from ..protos import jobs_pb2
from . import needs
from .command import Command
from .fleet import Fleet
from .needs import NeedValue, Pairs
from .submission import check_job_count

EachEnv: TypeAlias = Mapping[str, NeedValue | Iterable[NeedValue]]
OnWarning: TypeAlias = Callable[[str], object]


class Point(NamedTuple):
    """What sets one job of a sweep apart from the others."""

    needs: Pairs
    env: Pairs

    def applied_to(self, command: Command) -> Command:
        if not (self.needs or self.env):
            return command
        if both := [name for name, _ in self.env if name in command.env]:
            raise BadRequest(f"{clip(both[0])} has both one value and a list of values: leave out one of them")
        others = needs.without(needs.pairs(command.needs), [key for key, _ in self.needs])
        variables = {_variable(key): _literal(key, value) for key, value in self.needs}
        return replace(command, needs=[*others, *self.needs], env={**variables, **command.env, **dict(self.env)})

    def shown(self) -> list[jobs_pb2.SweepValue]:
        values = [*((key, _literal(key, value)) for key, value in self.needs), *self.env]
        return [jobs_pb2.SweepValue(key=key, value=value[:LABEL_CHARS_MAX]) for key, value in values]


def _variable(key: str) -> str:
    return "MATCHYARD_EACH_" + re.sub("[^A-Z0-9]", "_", key.upper())


def _literal(key: str, value: str) -> str:
    return value if key in LITERAL_KEYS else value.removeprefix("=")


def points(
    fleet: Fleet, command: Command, keys: Sequence[str], env: EachEnv, spec: jobs_pb2.JobSpec, on_warning: OnWarning
) -> list[Point]:
    """The first key varies slowest. Each key has the values that the fleet offers beside those of the keys before."""
    variables = [_env_values(name, values) for name, values in env.items()]
    check_job_count(per_choice := math.prod(map(len, variables)))
    given = needs.pairs(command.needs)
    choices: list[Pairs] = [[]]
    for key in dict.fromkeys(keys):
        longer: list[Pairs] = []
        for chosen in choices:
            wanted = [*needs.without(given, [one for one, _ in chosen]), *chosen]
            longer += [[*chosen, (key, value)] for value in _need_values(fleet, wanted, key, spec, on_warning)]
            check_job_count(len(longer) * per_choice)
        choices = longer
    return [Point(chosen, list(values)) for chosen in choices for values in itertools.product(*variables)]


def _env_values(name: str, values: NeedValue | Iterable[NeedValue]) -> Pairs:
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        values = list(itertools.islice(values, JOBS_PER_REQUEST_MAX + 1))
        if not 0 < len(values) <= JOBS_PER_REQUEST_MAX:
            raise BadRequest(f"a sweep takes from 1 to {JOBS_PER_REQUEST_MAX:,} values for {clip(name)}")
    return list(dict.fromkeys(needs.pairs({name: values})))


def _need_values(fleet: Fleet, wanted: Pairs, key: str, spec: jobs_pb2.JobSpec, on_warning: OnWarning) -> list[str]:
    values = needs.alternatives(wanted, key)
    if not values or "*" in values:

        def warn(value: str, cause: str) -> None:
            if needs.exactly(key, value) not in values:
                on_warning(f"skipping {clip(key)}={clip(masked(key, value))}: {cause}")

        others = needs.without(wanted, [key])
        found = fleet.values_of(key, others, bots=spec.bots, reservation=spec.reservation, on_skipped=warn)
        values = list(dict.fromkeys([v for v in values if v != "*"] + [needs.exactly(key, v) for v in found]))
    if not values:
        cause = f"no working bot that fits the job has a value for '{clip(key)}'"
        if key.startswith("resources:"):
            cause = f"'{clip(key)}' is an amount that the job chooses"
        raise NotReady(f"{cause}: give the values as needs")
    return values

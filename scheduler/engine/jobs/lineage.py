"""Works out what the copies of retried jobs have to wait for.

A job and all of its copies are one *family*, which has the first one's id. A job's family is always younger than the
families that it waits for, so copies are submitted in that order.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ....protos import jobs_pb2
from ....storage.batches import batches_by_length
from ...core.model import State
from ...database import history
from ..state.encoding import origin_of
from ..state.pacing import paced
from ..state.state import EngineState

_LOADED_AT_ONCE = 500


class _Other(NamedTuple):
    family: int
    has_succeeded: bool
    needed: tuple[int, ...]


def family_of(job_id: int, spec: jobs_pb2.JobSpec) -> int:
    return spec.retry_of or job_id


async def latest_copies(state: EngineState, families: Iterable[int]) -> dict[int, int]:
    """Leaves out the families that have no copy."""
    latest: dict[int, int] = {}
    for some in batches_by_length(list(families), _LOADED_AT_ONCE):
        latest |= await state.query(partial(history.latest_copies, originals=some))
    return latest


def _needed(spec: jobs_pb2.JobSpec) -> tuple[int, ...]:
    return (*spec.after, spec.follows) if spec.follows else tuple(spec.after)


class Lineage:
    """Lasts for one retry. Call `load`, and then `redirect` for each job in order of family."""

    def __init__(self, state: EngineState, *, keeps_all: bool) -> None:
        self._state = state
        self._keeps_all = keeps_all  # Even a dependency on a job that is not retried now.
        self._others: dict[int, _Other] = {}  # The jobs that are waited for, and not retried now.
        self._latest: dict[int, int] = {}
        self._copies: dict[int, int] = {}  # The number of a copy within the request, by id and by family.
        self._copies_above: dict[int, frozenset[int]] = {}  # Those that one of `_others` needs, however indirectly.

    async def load(self, specs: dict[int, jobs_pb2.JobSpec]) -> None:
        state, seen, wanted = self._state, set(specs), set[int]()
        oldest = min((family_of(*job) for job in specs.items()), default=0)
        async for spec in paced(specs.values(), state.clock):
            wanted.update(_needed(spec), spec.after_any, *(given.jobs for given in spec.input_from))
        while unseen := list(wanted - seen):
            seen, wanted = seen | wanted, set()
            for some in batches_by_length(unseen, _LOADED_AT_ONCE):
                async for job in paced((await state.find_jobs(some, with_results=False)).values(), state.clock):
                    family = family_of(job.id, spec := origin_of(job).spec)
                    needed = _needed(spec) if family > oldest else ()
                    self._others[job.id] = _Other(family, job.state == State.COMPLETED, needed)
                    wanted.update(needed)
        self._latest = await latest_copies(state, {other.family for other in self._others.values()})

    def redirect(self, job_id: int, spec: jobs_pb2.JobSpec, number: int, *, still_follows: bool) -> None:
        """Turns the dependencies of a job's spec into those of its copy, which has that number in the request."""
        needed = () if still_follows else _needed(spec)
        kept = self._redirected(() if still_follows else spec.after)
        spec.after[:] = dict.fromkeys([*kept, *sorted(self._copies_among(needed), reverse=True)])
        spec.after_any[:] = self._redirected(spec.after_any)
        for given in spec.input_from:
            given.jobs[:] = [self._copy(other) or self._stand_in(other) for other in given.jobs]
        spec.retry_of = family_of(job_id, spec)
        self._copies[job_id] = number
        self._copies.setdefault(spec.retry_of, number)

    def _copy(self, job_id: int) -> int:
        other = self._others.get(job_id)
        return self._copies.get(other.family if other else job_id, 0)

    def _stand_in(self, job_id: int) -> int:
        """The job itself, unless it did not succeed and has been retried before."""
        other = self._others.get(job_id)
        return self._latest.get(other.family, job_id) if other and not other.has_succeeded else job_id

    def _redirected(self, ids: Sequence[int]) -> list[int]:
        kept = (self._copy(one) or (self._keeps_all and one in self._others and self._stand_in(one)) for one in ids)
        return list(filter(None, kept))

    def _copies_among(self, ids: Sequence[int]) -> set[int]:
        """It looks through the jobs that are left out. It does not recurse, as a chain may be thousands long."""
        above, stack = self._copies_above, list(ids)
        while stack:
            if (one := stack[-1]) not in above:
                needed = self._others[one].needed if one in self._others else ()
                if copy := self._copy(one):
                    above[one] = frozenset([copy])
                elif unknown := [other for other in needed if other not in above]:
                    stack += unknown
                    continue
                else:
                    above[one] = frozenset().union(*(above[other] for other in needed))
            stack.pop()
        return set().union(*(above[one] for one in ids))

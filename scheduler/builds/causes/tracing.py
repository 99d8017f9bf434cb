"""Turns differences into causes, and follows a changed input back through the actions that made it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from ....common.errors import BadRequest
from ....common.lru import LruCache
from ....protos.causes_pb2 import Cause, Difference
from ....storage.digests import Digest
from ....storage.server import Storage
from ...identity import Requester
from ..job_tables import JobTables, StoredJob
from . import wording
from .differences import CONFIGURATION, Differences, compare
from .earlier_runs import EarlierRuns
from .tree_differences import EXECUTABLE

STEPS_MAX = 100
INPUTS_FOLLOWED_MAX = 10
CAUSES_PER_PART_MAX = 5
# This holds the time, so it differs whenever a stamped action runs. Bazel never runs one again for that alone.
_VOLATILE_STATUS = "bazel-out/volatile-status.txt"

# The first cause of a job against another, by their ids and the instances that the caller may see.
KnownCauses = LruCache[tuple[int, int, frozenset[str] | None], bytes]


def _hash(shown: str) -> str:
    try:
        return Digest.parse(shown.removesuffix(EXECUTABLE)).hash
    except BadRequest:
        return ""


class Tracer:
    """Lasts for one call."""

    def __init__(self, jobs: JobTables, storage: Storage, requester: Requester, known: KnownCauses) -> None:
        self.runs = EarlierRuns(jobs, storage, requester)
        self._storage, self._instances, self._known = storage, requester.instances, known

    async def first_cause(self, job: StoredJob, other: StoredJob, steps: int = 0) -> Cause:
        if (known := self._known.get(key := (job.id, other.id, self._instances))) is not None:
            return Cause.FromString(known)
        async with aclosing(self.causes(job, other, await compare(self._storage, other, job), steps)) as causes:
            cause = await anext(causes)
        self._known.put(key, cause.SerializeToString(), cause.ByteSize() + 300)
        return cause

    async def causes(
        self, job: StoredJob, other: StoredJob, found: Differences, steps: int = 0
    ) -> AsyncGenerator[Cause]:
        """Yields at least one. An action's own differences come before its inputs', which may only follow from them."""
        if job.action == other.action:
            yield wording.of_same_action(job, other)
            return
        inputs, arguments, settings = (
            found.of(part) for part in (Difference.INPUT, Difference.ARGUMENTS, Difference.SETTING)
        )
        # A new source is also a new argument, and the source says more.
        words = {one.after or one.before for one in arguments if one.change != Difference.CHANGED}
        named = [one for one in inputs if one.name in words and one.change != Difference.CHANGED]
        for word, some in (
            (wording.of_setting, [one for one in settings if one.name == CONFIGURATION]),
            (wording.of_variable, found.of(Difference.ENVIRONMENT)),
            (wording.of_property, found.of(Difference.PLATFORM)),
            (wording.of_input, named),
            (wording.of_argument, arguments),
            (wording.of_setting, [one for one in settings if one.name != CONFIGURATION]),
        ):
            for one in some[:CAUSES_PER_PART_MAX]:
                yield word(one)
        inputs.sort(key=lambda one: one.name == _VOLATILE_STATUS)
        for one in inputs[:INPUTS_FOLLOWED_MAX]:
            yield await self._follow(job, other, one, steps)
        if found.lost or not found.items:
            yield wording.unknown(found.lost)

    async def _follow(self, job: StoredJob, other: StoredJob, changed: Difference, steps: int) -> Cause:
        before, after = _hash(changed.before), _hash(changed.after)
        is_new_content = before and after and before != after
        if not is_new_content or steps >= STEPS_MAX or not (maker := await self.runs.maker(job, changed.name, after)):
            return wording.of_input(changed)
        earlier = await self.runs.maker(other, changed.name, before)
        if earlier is None or earlier.origin.target != maker.origin.target:
            earlier = await self.runs.last_run(maker)
            if earlier and earlier.action == maker.action:  # Nothing shows that it is what made the old input.
                earlier = None
        if earlier is None or earlier.id == maker.id:
            return wording.of_input(changed)
        if maker.action == earlier.action:
            cause = wording.not_reproducible(maker)
        else:
            cause = await self.first_cause(maker, earlier, steps + 1)
        step = Cause.Step(path=changed.name, target=maker.origin.target, job_id=maker.id, other_id=earlier.id)
        cause.steps.insert(0, step)
        return cause

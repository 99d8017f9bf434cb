"""Makes the copies with which ended jobs are run again.

A copy drops its dependencies, but keeps what holds a pair together and a rollout in order.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ....protos import jobs_pb2
from ..state.encoding import origin_of
from ..state.job_record import AnyJob
from ..state.pacing import paced


@dataclass(slots=True)
class _Rollout:
    number: int
    # Originals that waited for the same job had the same turn.
    waited_for: int = -1
    last_turn: list[int] = field(default_factory=list)
    this_turn: list[int] = field(default_factory=list)


async def copies(jobs: Sequence[AnyJob], clock: Callable[[], float]) -> list[tuple[str, jobs_pb2.JobSpec]]:
    """Returns the instance and the spec of each copy. `jobs` have to be in order of id."""
    origins = [origin_of(job) async for job in paced(jobs, clock)]
    is_one_batch = len({origin.batch_id for origin in origins}) == 1
    unfollowed: dict[int, list[int]] = defaultdict(list)
    rollouts: dict[tuple[int, int], _Rollout] = {}
    specs = []
    async for index, (job, origin) in paced(enumerate(zip(jobs, origins, strict=True)), clock):
        spec, reference = origin.spec, -index - 1
        specs.append((job.instance, spec))
        waited_for = max(spec.after_any, default=0)
        del spec.after[:], spec.after_any[:]
        spec.follows = unfollowed[spec.follows].pop() if unfollowed[spec.follows] else 0
        unfollowed[job.id].append(reference)
        if not is_one_batch:  # A request counts its failures together.
            spec.stop_after_failures = 0
        if spec.line:
            rollout = rollouts.setdefault((origin.batch_id, spec.line), _Rollout(len(rollouts) + 1))
            if waited_for != rollout.waited_for:
                rollout.waited_for, rollout.last_turn, rollout.this_turn = waited_for, rollout.this_turn, []
            rollout.this_turn.append(reference)
            spec.line, spec.after_any[:] = rollout.number, () if spec.follows else rollout.last_turn
    return specs

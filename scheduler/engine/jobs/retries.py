"""Makes the copies with which ended jobs are run again.

A copy keeps what holds a pair together and a rollout in order. `Lineage` decides what else it waits for.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....common.errors import BadRequest
from ....common.limits import JOBS_PER_REQUEST_MAX
from ....protos import jobs_pb2
from ...database import history
from ..state.encoding import origin_of
from ..state.job_record import AnyJob
from ..state.pacing import paced
from ..state.state import EngineState
from ..views import FarmView
from .lineage import Lineage, family_of, latest_copies

DEPENDENCIES_PER_REQUEST_MAX = 1_000_000


@dataclass(slots=True)
class _Rollout:
    number: int
    # Originals that waited for the same job had the same turn.
    waited_for: int = -1
    last_turn: list[int] = field(default_factory=list)
    this_turn: list[int] = field(default_factory=list)


async def not_retried_yet(state: EngineState, view: FarmView, chosen: jobs_pb2.JobFilter) -> list[AnyJob]:
    """The jobs that pass the filter and are the newest of their families, oldest first."""
    ids = await view.find_job_ids(chosen, history.ID_MAX, JOBS_PER_REQUEST_MAX + 1)
    if len(ids) > JOBS_PER_REQUEST_MAX:
        raise BadRequest(f"over {JOBS_PER_REQUEST_MAX:,} jobs pass that filter: retry them in parts, by id")
    jobs = await view.find_jobs(ids, with_results=False)
    families = {job.id: family_of(job.id, origin_of(job).spec) async for job in paced(jobs.values(), state.clock)}
    latest = await latest_copies(state, set(families.values()))
    return [jobs[job_id] for job_id in sorted(jobs) if latest.get(families[job_id], job_id) == job_id]


async def copies(
    state: EngineState, jobs: Sequence[AnyJob], *, keeps_all_dependencies: bool, without_group: bool = False
) -> tuple[list[tuple[str, jobs_pb2.JobSpec]], list[int]]:
    """Returns the instance and the spec of each copy, and which of `jobs` each is the copy of."""
    origins = [origin_of(job) async for job in paced(jobs, state.clock)]
    order = sorted(range(len(jobs)), key=lambda at: (family_of(jobs[at].id, origins[at].spec), jobs[at].id))
    lineage, dependencies = Lineage(state, keeps_all=keeps_all_dependencies), 0
    await lineage.load({job.id: origin.spec for job, origin in zip(jobs, origins, strict=True)})
    is_one_batch = len({origin.batch_id for origin in origins}) == 1
    unfollowed: dict[int, list[int]] = defaultdict(list)
    rollouts: dict[tuple[int, int], _Rollout] = {}
    specs = []
    async for index, at in paced(enumerate(order), state.clock):
        job, origin = jobs[at], origins[at]
        spec, reference = origin.spec, -index - 1
        specs.append((job.instance, spec))
        if without_group or not origin.submitted:  # A build is over, whoever runs one of its actions again.
            spec.group, spec.max_running = "", 0
            spec.tags[:] = [tag for tag in spec.tags if origin.submitted or not tag.startswith("invocation=")]
        if origin.HasField("unmerged_action"):
            spec.action_digest.CopyFrom(origin.unmerged_action)
        waited_for = max(spec.after_any, default=0)
        if spec.line:  # Its turn is worked out afresh below.
            spec.after_any[:] = [other for other in spec.after_any if other < origin.batch_id]
        follows = unfollowed[spec.follows].pop() if unfollowed[spec.follows] else 0
        lineage.redirect(job.id, spec, reference, still_follows=bool(follows))
        spec.follows = follows
        if (dependencies := dependencies + len(spec.after)) > DEPENDENCIES_PER_REQUEST_MAX:
            raise BadRequest(f"the copies would have over {DEPENDENCIES_PER_REQUEST_MAX:,} dependencies: retry fewer")
        unfollowed[job.id].append(reference)
        if not is_one_batch:  # A request counts its failures together.
            spec.stop_after_failures = 0
        if spec.line:
            rollout = rollouts.setdefault((origin.batch_id, spec.line), _Rollout(len(rollouts) + 1))
            if waited_for != rollout.waited_for:
                rollout.waited_for, rollout.last_turn, rollout.this_turn = waited_for, rollout.this_turn, []
            rollout.this_turn.append(reference)
            spec.line = rollout.number
            spec.after_any.extend(() if spec.follows else rollout.last_turn)
    return specs, order

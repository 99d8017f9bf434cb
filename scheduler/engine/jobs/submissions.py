"""Takes in batch jobs. A request is checked, and then accepted whole or not at all."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter

from ....common.errors import BadRequest, NotFound, NotReady
from ....common.limits import JOBS_PER_REQUEST_MAX, LABEL_CHARS_MAX, MIB, NAME_CHARS_MAX
from ....common.needs.masking import masked
from ....common.text import clip
from ....common.units import DURATION_MAX_SECONDS, format_size
from ....protos import jobs_pb2, records_pb2
from ....storage.digests import Digest, MissingBlobs, digest_function
from ....storage.resource_names import check_instance_name
from ....storage.server import OpenAction
from ...core.backlog import Work
from ...core.model import State
from ...database import history
from ...identity import Requester
from ..state.intake import Arrival, Intake
from ..state.pacing import paced
from ..state.state import EngineState
from ..views import FarmView
from .arrivals import cached, describe_action
from .input_sources import check_sources, wait_for_sources
from .retries import DEPENDENCIES_PER_REQUEST_MAX, copies, not_retried_yet

TAGS_MAX = 64
BOTS_PER_JOB_MAX = 10_000
ATTEMPTS_MAX = 100
RETRIES_MAX = 100
SWEEP_VALUES_MAX = 16
# A request with more jobs, or more dependencies, is taken in a little at a time.
JOBS_AT_ONCE_MAX, DEPENDENCIES_AT_ONCE_MAX = 32, 2000
ARGUMENT_CHARS_LISTED = 2000
# Each job has its own copy of its Action, and of a cached result, so a small request can stand for far more.
STORED_BYTES_PER_REQUEST_MAX = 256 * MIB


Specs = Sequence[tuple[str, jobs_pb2.JobSpec]]  # Each job with its instance.


class Submissions:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def submit(self, request: jobs_pb2.SubmitJobsRequest, requester: Requester) -> list[int]:
        _check_count(len(request.jobs), "jobs in one request", JOBS_PER_REQUEST_MAX)
        instance, clock = request.instance_name, self._state.clock
        specs = [(instance, spec) async for spec in paced(request.jobs, clock)]
        async for _, spec in paced(specs, clock):
            spec.retry_of = 0
        if requester.instances is not None:
            others = await _earlier_jobs_named(specs, clock)
            _check_count(len(others), "job ids", JOBS_PER_REQUEST_MAX)
            await FarmView(self._state, requester).get_jobs(sorted(others), with_results=False)
        return await self._accept_once(specs, requester, request.request_id)

    async def retry(self, request: jobs_pb2.RetryJobsRequest, requester: Requester) -> list[int]:
        """Submits a copy of each ended job, and returns the new ids in the same order."""
        state, view, by_filter = self._state, FarmView(self._state, requester), request.HasField("filter")
        if by_filter:
            jobs = await not_retried_yet(state, view, request.filter)
        else:
            jobs = await view.get_jobs(request.ids, with_results=False)
        for job in jobs:
            if job.outcome is None:
                raise NotReady(f"job {job.id} is still {job.state.name}: cancel it first, or wait for it to end")
        specs, order = await copies(state, jobs, keeps_all_dependencies=by_filter, without_group=request.without_group)
        async for _, spec in paced(specs, state.clock):
            spec.skip_cache_lookup = request.rerun
        try:
            ids = await self._accept_once(specs, requester, request.request_id)
        except MissingBlobs:
            raise NotReady("the command or inputs are no longer in the store: submit the job afresh") from None
        # When a request is repeated, its filter finds other jobs than it did.
        return ids if by_filter else [new_id for _, new_id in sorted(zip(order, ids, strict=False))]

    async def _accept_once(self, specs: Specs, requester: Requester, request_id: str) -> list[int]:
        """A repeated `request_id` gets the same ids again."""
        user = requester.user
        await _check_request(specs, request_id, self._state.clock)
        async with self._state.requests.earlier_jobs(user, request_id) as earlier:
            if earlier and not await FarmView(self._state, requester).find_jobs(earlier[:1], with_results=False):
                raise BadRequest(f"the request id '{clip(request_id)}' has been used for other jobs: choose another")
            if not earlier:
                await check_sources(specs, FarmView(self._state, requester), self._state.clock)
            return earlier or await self._accept(specs, user, request_id)

    async def _accept(self, specs: Specs, user: str, request_id: str) -> list[int]:
        state = self._state
        arrivals: list[Arrival] = []
        opened: dict[Digest, OpenAction] = {}
        paired = {index for index, (_, spec) in enumerate(specs) if spec.follows}
        dependencies = 0
        paired |= {-specs[index][1].follows - 1 for index in paired}
        room = STORED_BYTES_PER_REQUEST_MAX
        try:
            async for index, (instance, spec) in paced(enumerate(specs), state.clock):
                origin = records_pb2.JobOrigin(instance_name=instance, spec=spec, user=user, request_id=request_id)
                arrivals.append(arrival := await self._prepare(origin, opened, is_paired=index in paired))
                hit = arrival.outcome.result if arrival.outcome else None
                room -= origin.ByteSize() + (hit.ByteSize() if hit is not None else 0)
                if room < 0:
                    raise BadRequest(
                        f"the actions and cached results of these jobs are over the limit of "
                        f"{format_size(STORED_BYTES_PER_REQUEST_MAX)} for one request: submit at most {index:,} at once"
                    )
                if spec.follows:
                    _check_pair(arrivals[-spec.follows - 1], arrival)
                dependencies += len(spec.after) + len(spec.after_any)
            named = await _earlier_jobs_named(specs, state.clock) if dependencies else set()
            ended = await self._ended_dependencies(named, {})

            def add(now: float) -> list[int]:
                jobs = state.add_jobs(arrivals, now, ended)
                arrivals.clear()  # The jobs own the pins now, whatever happens next.
                return [job.id for job in jobs]

            if len(specs) <= JOBS_AT_ONCE_MAX and dependencies <= DEPENDENCIES_AT_ONCE_MAX:
                ids = state.apply(add)
            else:
                ids = await self._add_many(arrivals, named, ended)
        except BaseException:
            state.turn_away(arrivals)
            raise
        return await state.confirmed(ids)

    async def _add_many(self, arrivals: list[Arrival], named: set[int], ended: dict[int, State]) -> list[int]:
        """Makes and encodes the jobs where nobody sees them, accepts them all in one short step, and queues them."""
        state = self._state
        ids = state.reserve_ids(len(arrivals))
        intake = Intake(ids.start, state.clock())
        async for arrival in paced(arrivals, state.clock):
            intake.add(arrival)
        intake.encode()
        await self._ended_dependencies(named, ended)
        made: list[Arrival] = []

        def accept(_: float) -> Work:
            work = state.add_intake(intake, ended)
            made.extend(arrivals)
            arrivals.clear()  # The jobs own the pins now, whatever happens next.
            return work

        await state.work_off(state.apply(accept))
        async for _ in paced(ids, state.clock):
            made.pop()  # Even freeing them takes a while.
        return list(ids)

    async def _prepare(
        self, origin: records_pb2.JobOrigin, opened: dict[Digest, OpenAction], *, is_paired: bool
    ) -> Arrival:
        spec, state = origin.spec, self._state
        digest = Digest.from_proto(spec.action_digest, digest_function(spec.digest_function))
        if digest not in opened:
            opened[digest] = await state.storage.open_action(digest)
        needs = describe_action(state, opened[digest], origin)
        origin.submitted, origin.target = True, spec.name
        origin.arguments.extend(_abridged(opened[digest].command.arguments))
        # With no device to hold, only having the whole bot keeps other work from running beside a pair.
        spec.exclusive = spec.exclusive or (is_paired and not needs.devices)
        may_look_up = origin.cacheable and not (spec.skip_cache_lookup or is_paired or spec.after or spec.after_any)
        if may_look_up and (result := await state.resources.cache.get(origin.instance_name, digest)) is not None:
            return Arrival(origin, needs, outcome=cached(result))
        return Arrival(origin, needs, await state.storage.pin_inputs(opened[digest]))

    async def _ended_dependencies(self, named: set[int], ended: dict[int, State]) -> dict[int, State]:
        """Completes `ended`. More may end while this waits for the database, so it asks again until it has them all."""
        live = self._state.core.jobs.live
        while unknown := sorted(other for other in named if other not in ended and other not in live):
            ended |= await self._stored_states(unknown)
        return ended

    async def _stored_states(self, ids: Sequence[int]) -> dict[int, State]:
        state = self._state
        issued = [job_id for job_id in ids if job_id <= state.last_job_id]
        states = await state.query(lambda session: history.get_states(session, issued))
        if absent := [job_id for job_id in ids if job_id not in states]:
            raise NotFound(f"there is no job {absent[0]} to wait for: see `matchyard job list`")
        return {job_id: State(number) for job_id, number in states.items()}


async def _earlier_jobs_named(specs: Specs, clock: Callable[[], float]) -> set[int]:
    return {other async for _, spec in paced(specs, clock) for other in (*spec.after, *spec.after_any) if other > 0}


def _abridged(arguments: Sequence[str]) -> list[str]:
    kept, room = list[str](), ARGUMENT_CHARS_LISTED
    for argument in arguments:
        if len(argument) >= room:
            return [*kept, argument[:room] + "…"]
        kept.append(argument)
        room -= len(argument) + 1
    return kept


def _check_length(text: str, what: str, chars_max: int = NAME_CHARS_MAX) -> None:
    if len(text) > chars_max:
        raise BadRequest(f"{what} '{clip(text, 40)}' has {len(text):,} characters; the limit is {chars_max:,}")


def _check_count(number: int, what: str, limit: int) -> None:
    if number > limit:
        raise BadRequest(f"{number:,} {what} are too many; the limit is {limit:,}")


async def _check_request(specs: Specs, request_id: str, clock: Callable[[], float]) -> None:
    _check_length(request_id, "the request id")
    dependencies = 0
    async for _, spec in paced(specs, clock):
        if spec.input_from:
            wait_for_sources(spec)
        dependencies += max(len(spec.after), sum(len(given.jobs) for given in spec.input_from)) + len(spec.after_any)
    _check_count(dependencies, "dependencies in one request", DEPENDENCIES_PER_REQUEST_MAX)
    followed = set()
    async for index, (instance, spec) in paced(enumerate(specs), clock):
        check_instance_name(instance)
        _check_spec(spec)
        for other in (*spec.after, *spec.after_any):
            if other == 0 or other < -index:
                raise BadRequest(f"job {index + 1} of the request waits for {other}, which is no job before it")
        if spec.follows:
            if not -index <= spec.follows < 0 or spec.follows in followed:
                raise BadRequest("a job can follow only an earlier job of its request, which no other job follows")
            followed.add(spec.follows)


def _check_spec(spec: jobs_pb2.JobSpec) -> None:
    _check_length(spec.name, "the name", LABEL_CHARS_MAX)
    for what in ("group", "account", "reservation"):
        _check_length(getattr(spec, what), f"the {what}")
    _check_count(len(spec.tags), "tags on one job", TAGS_MAX)
    for tag in spec.tags:
        _check_length(tag, "the tag", LABEL_CHARS_MAX)
    _check_count(len(spec.sweep), "values of a sweep on one job", SWEEP_VALUES_MAX)
    for swept in spec.sweep:
        _check_length(swept.key, "the key of a sweep", LABEL_CHARS_MAX)
        _check_length(swept.value, "the value of a sweep", LABEL_CHARS_MAX)
        swept.value = masked(swept.key, swept.value)
    _check_count(len(spec.bots), "bots named by one job", BOTS_PER_JOB_MAX)
    for bot in spec.bots:
        _check_length(bot, "the bot id")
    _check_count(spec.max_attempts, "attempts", ATTEMPTS_MAX)
    _check_count(spec.retries, "retries", RETRIES_MAX)
    if spec.max_running and not spec.group:
        raise BadRequest("a limit on running jobs applies to a group: give --group, or submit a sweep")
    if not 0 <= (seconds := spec.await_restart_seconds) <= DURATION_MAX_SECONDS:
        raise BadRequest(f"the wait for a restart is from 0 seconds to 100 years, not {seconds:g} seconds")
    if math.isnan(spec.start_within_seconds) or not 0 <= spec.start_within_seconds <= DURATION_MAX_SECONDS:
        raise BadRequest(f"a deadline is from 0 seconds to 100 years away, not {spec.start_within_seconds:g} seconds")


def _check_pair(first: Arrival, second: Arrival) -> None:
    """The second takes over the first's place on its bot, so it has to ask for just the same."""
    one, other = first.origin.spec, second.origin.spec
    if other.after or other.after_any:
        raise BadRequest("a job that follows another cannot wait for more: give the dependencies to the first")
    if any(spec.retries or spec.preemptible or spec.await_restart_seconds for spec in (one, other)):
        raise BadRequest("nothing may come between jobs that run back to back: leave out --retries and --preemptible")
    if one.input_from != other.input_from:
        raise BadRequest("jobs that run back to back have to take their inputs from the same jobs")
    if one.max_running != other.max_running or (one.max_running and one.group != other.group):
        raise BadRequest("jobs that run back to back have to have the same limit on running jobs, in the same group")
    options = attrgetter("bots", "reservation", "exclusive", "digest_function")
    needs = attrgetter("host", "identity", "resources", "devices", "network")
    if needs(first.needs) != needs(second.needs) or options(one) != options(other):
        raise BadRequest("jobs that run back to back have to have the same needs, bots and reservation")

"""Turns an Execute call into a job, or adds its caller to the job that already runs the same action."""

import random
from collections.abc import AsyncGenerator
from functools import partial

from google.longrunning import operations_proto_pb2 as operations_pb

from ....common.needs.language import Needs
from ....protos import records_pb2
from ....storage.digests import Digest, MissingBlobs
from ...core.model import Caller, Job
from ...identity import Requester
from ..state.encoding import merge_key
from ..state.intake import Arrival
from ..state.job_record import AnyJob
from ..state.state import EngineState
from ..views import FarmView
from .arrivals import cached, describe_action, lacking
from .operations import Operations

_random = random.Random()


class Executions:
    def __init__(self, state: EngineState, operations: Operations) -> None:
        self._state = state
        self._operations = operations

    def execute(
        self,
        origin: records_pb2.JobOrigin,
        action: Digest,
        requester: Requester,
        *,
        detached: bool = False,
        is_first_try: bool = False,
        inline: bytes = b"",
    ) -> AsyncGenerator[operations_pb.Operation]:
        """Yields the operation until it is done. `inline` is an ExecuteRequest with only its `inline_*` fields."""
        caller = Caller(f"{_random.getrandbits(64):016x}", origin.user, detached, inline=inline)
        start = partial(self._start_once, origin, action, caller, is_first_try)
        return self._operations.follow_job(start, FarmView(self._state, requester))

    async def _start_once(
        self, origin: records_pb2.JobOrigin, action: Digest, caller: Caller, is_first_try: bool
    ) -> tuple[AnyJob, Caller]:
        """A repeated request gets the job that it made before, and its place as that job's first caller."""
        async with self._state.requests.earlier_jobs(
            origin.user, origin.request_id, is_first_try=is_first_try
        ) as earlier:
            for job in (await self._state.find_jobs(earlier)).values() if earlier else ():
                if job.callers and not job.callers[0].deleted:
                    return job, job.callers[0]
            return self._start(await self._prepare(origin, action, caller), action, caller), caller

    async def _prepare(self, origin: records_pb2.JobOrigin, action: Digest, caller: Caller) -> Arrival:
        state, needs = self._state, Needs()
        try:
            opened = await state.storage.open_action(action)
            needs = describe_action(state, opened, origin)
            if origin.cacheable and not origin.spec.skip_cache_lookup:
                result = await state.resources.cache.get(origin.instance_name, action)
                if result is not None:
                    return Arrival(origin, needs, None, cached(result), (caller,))
            return Arrival(origin, needs, await state.storage.pin_inputs(opened), None, (caller,))
        except MissingBlobs as error:
            # This goes into the response and not the call's status, because Pants recovers from no other form.
            return Arrival(origin, needs, None, lacking(error), (caller,))

    def _start(self, arrival: Arrival, action: Digest, caller: Caller) -> Job:
        state, origin = self._state, arrival.origin
        is_new = False

        def join_or_add(now: float) -> Job:
            nonlocal is_new
            if origin.cacheable and not arrival.outcome:
                key = merge_key(origin.instance_name, action)
                if job := state.core.jobs.join(key, caller, origin.spec.priority, now):
                    state.resources.counters.merged += 1
                    return job
            [job] = state.add_jobs([arrival], now)
            is_new = True
            return job

        caller.watchers = 1  # It starts to watch in a moment, and its job must not be set aside until then.
        try:
            return state.apply(join_or_add)
        finally:
            caller.watchers = 0
            if not is_new:
                state.turn_away([arrival])

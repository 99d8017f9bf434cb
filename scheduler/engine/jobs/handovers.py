"""Pins the outputs that waiting jobs will take as inputs, and lays them in once the core says that it is time.

The merged Action replaces the submitted one in the job's stored request. Until that is committed, a restart does it
all again from the records of the sources, which are spared from pruning meanwhile.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeVar

from ....common.errors import Code, Exhausted, MatchyardError, NeverFits, NotFound, Unavailable
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs
from ....storage.merging import Piece
from ...core.effects import HandoverEffect, InputsDue, OutputsWanted
from ...core.model import Job, Outcome, Request, State
from ..state.encoding import origin_of
from ..state.pacing import paced
from ..state.restoring import pin_restored_jobs
from ..state.state import EngineState
from .arrivals import cached

log = logging.getLogger(__name__)
T = TypeVar("T")

WORK_AT_ONCE_MAX = 8
RETRY_SECONDS = 1.0
# Outputs that can never fit beside each other must not hold the store for ever.
ROOM_AWAITED_SECONDS_MAX = 600.0


class Handovers:
    def __init__(self, state: EngineState) -> None:
        self._state = state
        # Each gives the root of a source's pinned outputs, or None if its takers cannot have them.
        self._outputs: dict[int, asyncio.Task[Digest | None]] = {}
        self._slots = asyncio.Semaphore(WORK_AT_ONCE_MAX)

    async def run(self) -> None:
        """Runs for ever. It also pins the restored jobs' inputs, as eviction has to wait for both kinds of pin."""
        state, effects = self._state, self._state.handover_effects
        async with asyncio.TaskGroup() as tasks:
            async for _ in paced(range(effects.qsize()), state.clock):
                self._act(effects.get_nowait(), tasks)
            tasks.create_task(self._pin_restored(list(self._outputs.values())))
            async for _ in paced(count(), state.clock):
                self._act(await effects.get(), tasks)

    async def _pin_restored(self, outputs: Sequence[asyncio.Task[Digest | None]]) -> None:
        if outputs:
            await asyncio.wait(outputs)
        await pin_restored_jobs(self._state)

    def _act(self, effect: HandoverEffect, tasks: asyncio.TaskGroup) -> None:
        if isinstance(effect, InputsDue):
            tasks.create_task(self._lay_inputs(self._state.core.jobs.links.with_followers(effect.job)))
        elif isinstance(effect, OutputsWanted):
            self._outputs[effect.job_id] = tasks.create_task(self._keep_outputs(effect.job_id))
        elif task := self._outputs.pop(effect.job_id, None):
            task.cancel()
            if (pin := self._state.output_pins.pop(effect.job_id, None)) is not None:
                self._state.storage.release(pin)

    # Sources

    async def _keep_outputs(self, source_id: int) -> Digest | None:
        try:
            return await self._patiently(source_id, partial(self._pin_outputs, source_id))
        except Exception as error:
            why = "they are no longer in the store" if isinstance(error, MissingBlobs) else _cause(error)
            message = f"it cannot have the outputs of job {source_id}: {why}"
        # A job that arrives meanwhile fails too. Once none is left, the core has this task cancelled.
        while takers := self._state.core.jobs.handovers.takers.get(source_id):
            async for taker in paced(list(takers.values()), self._state.clock):
                await self._fail(taker, message)
        return None

    async def _pin_outputs(self, source_id: int) -> Digest | None:
        state = self._state
        if not (source := (await state.find_jobs([source_id])).get(source_id)):
            raise NotFound("its record has been pruned")
        if source.state != State.COMPLETED or not source.outcome:
            return None  # The core fails those that wait for it.
        result, function = source.outcome.result or re_pb.ActionResult(), source.request.action.function
        root = await state.storage.trees.outputs(result, function, "its outputs")
        state.output_pins[source_id] = await state.storage.pin_tree(root)
        return root

    # Takers

    async def _lay_inputs(self, jobs: Sequence[Job]) -> None:
        """`jobs` run back to back, so the first starts only once all have their inputs."""
        first, roots = jobs[0], {}
        for source_id in first.input_from:
            if (task := self._outputs.get(source_id)) and not task.done():
                await asyncio.wait([task])
            if first.outcome or not task or task.cancelled() or not (root := task.result()):
                return
            roots[source_id] = root
        try:
            for job in reversed(jobs):
                await self._patiently(first.id, partial(self._lay, job, roots, is_paired=len(jobs) > 1))
        except Exception as error:
            await self._fail(first, f"its inputs cannot be put together: {_cause(error)}")

    async def _lay(self, job: Job, roots: dict[int, Digest], *, is_paired: bool) -> None:
        state = self._state
        if job.outcome or not job.input_from:
            return
        request = await self._merged_request(job, roots)
        hit = None
        if request.cacheable and not (is_paired or origin_of(job).spec.skip_cache_lookup):
            hit = await state.resources.cache.get(job.instance, request.action)
        outcome = None if hit is None else cached(hit)
        pin = None if outcome else await state.storage.pin_inputs(await state.storage.open_action(request.action))

        def supply(now: float) -> None:
            nonlocal pin
            if job.outcome is None:
                if pin is not None:
                    state.pins[job.id], pin = pin, state.pins.get(job.id)
                state.core.jobs.supply_inputs(job, request, outcome, now)

        try:
            state.apply(supply)
        finally:
            if pin is not None:
                state.storage.release(pin)

    async def _merged_request(self, job: Job, roots: dict[int, Digest]) -> Request:
        state, origin, function = self._state, origin_of(job), job.request.action.function
        action = re_pb.Action.FromString((await state.storage.open_action(job.request.action)).action_bytes)
        pieces = [Piece.folder("", Digest.from_proto(action.input_root_digest, function), "its own inputs")]
        for given in origin.spec.input_from:
            is_by_id = given.by_id or len(given.jobs) > 1
            async for source_id in paced(given.jobs, state.clock):
                folder = f"{given.folder or '.'}/{source_id}" if is_by_id else given.folder
                pieces.append(Piece.folder(folder, roots[source_id], f"the outputs of job {source_id}"))
        root = await state.storage.trees.merge(pieces, function)
        stored = re_pb.Action.FromString(origin.action)  # In this copy, passwords are masked.
        for one in (action, stored):
            one.input_root_digest.CopyFrom(root.to_proto())
        digest = await state.storage.write(action.SerializeToString(), function)
        origin.unmerged_action.CopyFrom(origin.spec.action_digest)
        origin.spec.action_digest.CopyFrom(digest.to_proto())
        origin.action = stored.SerializeToString()
        return Request(digest, origin.cacheable, origin.SerializeToString())

    # Trouble

    async def _fail(self, job: Job, message: str) -> None:
        fail = partial(self._state.core.jobs.fail_inputs, job, Outcome(Code.FAILED_PRECONDITION, message))
        while True:
            try:
                return self._state.apply(fail)
            except MatchyardError:
                await asyncio.sleep(RETRY_SECONDS)

    async def _patiently(self, job_id: int, work: Callable[[], Awaitable[T]]) -> T:
        """Waits for a store or a database that is away, and for a while for one that is full."""
        holdups, tries_for_room = self._state.core.jobs.handovers.holdups, ROOM_AWAITED_SECONDS_MAX / RETRY_SECONDS
        try:
            while True:
                try:
                    async with self._slots:
                        return await work()
                except (Unavailable, Exhausted) as error:
                    tries_for_room -= isinstance(error, Exhausted)
                    if tries_for_room < 0 or isinstance(error, NeverFits):
                        raise
                    holdups[job_id] = str(error)
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            holdups.pop(job_id, None)


def _cause(error: Exception) -> str:
    if isinstance(error, MatchyardError):
        return str(error)
    log.error("handing over outputs hit a bug", exc_info=error)
    return "the server hit a bug, and its log has the details"

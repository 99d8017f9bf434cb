"""Answers questions about jobs. Nothing here changes one."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence

from ....common.budget import SMALL_PIECE_BYTES
from ....common.errors import BadRequest, Exhausted
from ....common.limits import MESSAGE_BYTES_MAX
from ....common.units import format_size
from ....protos import jobs_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import MissingBlobs
from ...identity import Requester
from ..paging import PAGE_BYTES_MAX, page_size, parse_token
from ..state.job_record import AnyJob
from ..state.pacing import paced
from ..state.state import EngineState
from ..views import FarmView
from .operations import find_operation

JOBS_PER_MESSAGE = 200
# A waiting job's reason follows the fleet, and nothing announces such a change.
REASONS_CHECKED_EVERY_SECONDS = 2.0


class JobQueries:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def get(self, ids: Sequence[int], requester: Requester) -> jobs_pb2.JobList:
        """Full records, with the whole command line while its blob lasts."""
        state = self._state
        view = FarmView(state, requester)
        reply, size = jobs_pb2.JobList(), 0
        for some, stored in await view.split_by_size(ids, PAGE_BYTES_MAX, with_results=True):
            requester.charge(min(size + stored, MESSAGE_BYTES_MAX))
            async for job in paced(await view.get_jobs(some), state.clock):
                reply.jobs.append(view.whole_job(job))
                with contextlib.suppress(MissingBlobs, BadRequest):
                    opened = await state.storage.open_action(job.request.action)
                    reply.jobs[-1].arguments[:] = opened.command.arguments
                    reply.jobs[-1].environment.extend(opened.command.environment_variables)
                    if reply.jobs[-1].submitted and reply.jobs[-1].HasField("exit_code"):
                        reply.jobs[-1].missing_outputs.extend(_missing_outputs(opened.command, reply.jobs[-1].result))
                size += reply.jobs[-1].ByteSize()
                if size > MESSAGE_BYTES_MAX:
                    raise Exhausted(
                        f"the records of these jobs are over the limit of {format_size(MESSAGE_BYTES_MAX)} for one "
                        "reply: ask for fewer at once"
                    )
                requester.charge(size)
        return await state.confirmed(reply)

    async def page(self, request: jobs_pb2.ListJobsRequest, requester: Requester) -> jobs_pb2.JobList:
        state, states = self._state, list[int](request.filter.states)
        size, before = page_size(request.page_size), parse_token(request.page_token)
        view = FarmView(state, requester)
        ids = await view.find_job_ids(request.filter, before, size + 1)
        jobs, size = await view.load_page(ids[:size], with_results=request.with_timings)
        reply, room = jobs_pb2.JobList(), PAGE_BYTES_MAX
        async for index, job_id in paced(enumerate(ids), state.clock):
            if index == size or room <= 0:
                reply.next_page_token = str(job_id + 1)
                break
            # The job may have been pruned, or have moved on, since the query.
            if (job := jobs.get(job_id)) and (not states or job.state in states):
                reply.jobs.append(view.job(job, with_timings=request.with_timings))
                room -= reply.jobs[-1].ByteSize()
        return await state.confirmed(reply)

    async def groups(self, names: Sequence[str], requester: Requester) -> jobs_pb2.GroupList:
        return await self._state.confirmed(await FarmView(self._state, requester).groups(names))

    async def watch(self, ids: Sequence[int], requester: Requester) -> AsyncGenerator[jobs_pb2.JobList]:
        """Yields each job as it is now, and then each change, until all have ended."""
        state = self._state
        view = FarmView(state, requester)
        with state.signals.on(ids) as signal:
            unfinished: dict[int, AnyJob] = {}
            told: dict[int, object] = {}

            async def news_of(jobs: Iterable[AnyJob]) -> AsyncIterator[jobs_pb2.JobList]:
                reply, size = jobs_pb2.JobList(), 0
                async for job in paced(jobs, state.clock):
                    if job.id in unfinished and told.get(job.id) != _standing(job):
                        reply.jobs.append(view.job(job))
                        size += reply.jobs[-1].ByteSize()
                        told[job.id] = _standing(job)
                        if job.outcome:
                            del unfinished[job.id]
                        if len(reply.jobs) == JOBS_PER_MESSAGE or size >= SMALL_PIECE_BYTES:
                            yield reply
                            reply, size = jobs_pb2.JobList(), 0
                if reply.jobs:
                    yield reply

            runs = await view.split_by_size(ids, PAGE_BYTES_MAX, with_results=False)
            # An unknown id is refused before any job is told of.
            for some, stored in runs[1:]:
                await requester.reserve(stored)
                await view.get_jobs(some, with_results=False)
            for some, stored in runs:
                await requester.reserve(stored)
                unfinished |= {job.id: job for job in await view.get_jobs(some, with_results=False)}
                async for reply in news_of(unfinished[job_id] for job_id in some if job_id in unfinished):
                    yield await state.confirmed(reply)
            requester.free_reply()
            while unfinished:
                state.check()
                changed: Sequence[AnyJob] = await signal.wait(REASONS_CHECKED_EVERY_SECONDS) or list(
                    unfinished.values()
                )
                async for reply in news_of(changed):
                    yield await state.confirmed(reply)

    async def explain(self, request: jobs_pb2.ExplainJobRequest, requester: Requester) -> jobs_pb2.Explanation:
        state = self._state
        view = FarmView(state, requester)
        if request.operation_name:
            job, _ = await find_operation(view, request.operation_name)
        else:
            [job] = await view.get_jobs([request.id], with_results=False)
        explanation = view.explain_job(job)
        if not job.outcome and (trouble := state.trouble()):
            explanation.summary += f"; for now no job can start or end, because {trouble}"
            return explanation
        return await state.confirmed(explanation)


def _missing_outputs(command: re_pb.Command, result: re_pb.ActionResult) -> list[str]:
    """The outputs that the command declares and its result lacks."""
    links = (result.output_symlinks, result.output_file_symlinks, result.output_directory_symlinks)
    made = {output.path or "." for kind in (result.output_files, result.output_directories, *links) for output in kind}
    declared = command.output_paths or [*command.output_files, *command.output_directories]
    return [path for path in declared if (path or ".") not in made]


def _standing(job: AnyJob) -> object:
    return job.state, job.reason, len(job.attempts)

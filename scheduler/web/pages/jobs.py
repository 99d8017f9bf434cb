"""Serves the list of jobs and each job's page, with its buttons to cancel and retry."""

import contextlib

from starlette.responses import Response

from ....common.errors import BadRequest, NotFound
from ....protos import jobs_pb2
from ....protos.job_phases import spans_of, totals
from ....storage.digests import MissingBlobs
from ..rendering import in_render_thread
from ..request_context import READ_BLOBS, RequestContext
from .file_trees import action_digest, output_entries
from .filters import JOB_STATES, job_filter
from .logs import Tails, read_tails

JOBS_PER_PAGE = 50


async def list_jobs(context: RequestContext) -> Response:
    found, problem = jobs_pb2.JobList(), ""
    try:
        request = jobs_pb2.ListJobsRequest(
            filter=job_filter(context), page_size=JOBS_PER_PAGE, page_token=context.query("page")
        )
        found = await context.ask("Jobs.ListJobs", request)
    except BadRequest as error:
        problem = str(error)
    return await context.render("jobs.html", 400 if problem else 200, found=found, states=JOB_STATES, problem=problem)


async def show_job(context: RequestContext) -> Response:
    job = await context.job()
    why = await context.ask("Jobs.ExplainJob", jobs_pb2.ExplainJobRequest(id=job.id))
    opened, tails, no_log = None, Tails(), ""
    if context.may(READ_BLOBS):
        with contextlib.suppress(MissingBlobs, BadRequest):
            opened = await context.site.resources.storage.open_action(action_digest(job))
    if not context.may("Jobs.ReadLog"):
        no_log = "your role may not read logs"
    else:
        try:
            tails = await read_tails(context, job)
        except NotFound as error:
            no_log = str(error)
    spans = spans_of(job)
    return await context.render(
        "job.html",
        job=job,
        why=why,
        digest=action_digest(job),
        opened=opened,
        tails=tails,
        no_log=no_log,
        spans=spans,
        totals=totals(spans),
        outputs=await in_render_thread(lambda: output_entries(job.result)),
    )


async def cancel(context: RequestContext) -> Response:
    job = await context.job()
    await context.ask("Jobs.CancelJobs", jobs_pb2.CancelJobsRequest(filter=jobs_pb2.JobFilter(ids=[job.id])))
    return context.redirect(f"/jobs/{job.id}")


async def retry(context: RequestContext) -> Response:
    copies = await context.ask("Jobs.RetryJobs", jobs_pb2.RetryJobsRequest(ids=[context.job_id]))
    return context.redirect(f"/jobs/{copies.ids[0]}")

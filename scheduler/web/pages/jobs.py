"""Serves the list of jobs and each job's page, with its buttons to cancel and retry."""

import contextlib
import re
import uuid

from starlette.responses import Response

from ....common.errors import BadRequest, NotFound
from ....protos import causes_pb2, jobs_pb2
from ....protos.job_phases import spans_of, totals
from ....storage.digests import MissingBlobs
from ..rendering import in_render_thread
from ..request_context import READ_BLOBS, RequestContext
from .file_trees import action_digest, output_entries
from .filters import JOB_STATES, job_filter
from .logs import Tails, read_tails
from .sample_commands import SampleCommands

JOBS_PER_PAGE = 50


async def list_jobs(context: RequestContext) -> Response:
    found, problem = jobs_pb2.JobList(), ""
    try:
        request = jobs_pb2.ListJobsRequest(
            filter=job_filter(context), page_size=JOBS_PER_PAGE, page_token=context.query("page")
        )
        found = await context.ask("Jobs.ListJobs", request)
        if not found.jobs and (numbered := re.fullmatch(r"#([0-9]{1,18})", context.query("name").strip())):
            request.filter.ids[:], request.filter.names[:] = [int(numbered[1])], []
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
    spans, diff = spans_of(job), None
    # A submitted job runs because somebody asked, unless it could have come from the cache.
    if not job.cached and not (job.submitted and (not opened or opened.action.do_not_cache)):
        with contextlib.suppress(NotFound):
            diff = await context.ask("Causes.DiffJob", causes_pb2.DiffJobRequest(id=job.id))
    return await context.render(
        "job.html",
        job=job,
        why=why,
        diff=diff,
        digest=action_digest(job),
        opened=opened,
        tails=tails,
        commands=SampleCommands(context),
        request_id=uuid.uuid4().hex,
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
    """The form has an id, so that sending it twice makes one copy."""
    form_id = (await context.form()).get("request")
    request_id = f"page-{context.job_id}-{form_id}" if form_id else ""
    request = jobs_pb2.RetryJobsRequest(ids=[context.job_id], request_id=request_id, without_group=True, rerun=True)
    copies = await context.ask("Jobs.RetryJobs", request)
    return context.redirect(f"/jobs/{copies.ids[0]}")

"""The pages of all jobs and of one."""

import contextlib

from starlette.responses import Response

from ...common.errors import BadRequest, NotFound
from ...protos import jobs_pb2
from ...storage.digests import MissingBlobs
from .filters import JOB_STATES, job_filter
from .logs import Tails, read_tails
from .phases import spans_of, totals
from .rendering import off_loop
from .trees import action_digest, output_entries
from .visit import READ_BLOBS, Visit

JOBS_PER_PAGE = 50


async def list_jobs(visit: Visit) -> Response:
    found, problem = jobs_pb2.JobList(), ""
    try:
        request = jobs_pb2.ListJobsRequest(
            filter=job_filter(visit), page_size=JOBS_PER_PAGE, page_token=visit.query("page")
        )
        found = await visit.ask("Jobs.ListJobs", request)
    except BadRequest as error:
        problem = str(error)
    return await visit.page("jobs.html", 400 if problem else 200, found=found, states=JOB_STATES, problem=problem)


async def show_job(visit: Visit) -> Response:
    job = await visit.job()
    why = await visit.ask("Jobs.ExplainJob", jobs_pb2.ExplainJobRequest(id=job.id))
    opened, tails, no_log = None, Tails(), ""
    if visit.may(READ_BLOBS):
        with contextlib.suppress(MissingBlobs, BadRequest):
            opened = await visit.site.resources.storage.open_action(action_digest(job))
    if not visit.may("Jobs.ReadLog"):
        no_log = "your role may not read logs"
    else:
        try:
            tails = await read_tails(visit, job)
        except NotFound as error:
            no_log = str(error)
    spans = spans_of(job)
    return await visit.page(
        "job.html",
        job=job,
        why=why,
        digest=action_digest(job),
        opened=opened,
        tails=tails,
        no_log=no_log,
        spans=spans,
        totals=totals(spans),
        outputs=await off_loop(lambda: output_entries(job.result)),
    )


async def cancel(visit: Visit) -> Response:
    job = await visit.job()
    await visit.ask("Jobs.CancelJobs", jobs_pb2.CancelJobsRequest(filter=jobs_pb2.JobFilter(ids=[job.id])))
    return visit.redirect(f"/jobs/{job.id}")


async def retry(visit: Visit) -> Response:
    copies = await visit.ask("Jobs.RetryJobs", jobs_pb2.RetryJobsRequest(ids=[visit.job_id]))
    return visit.redirect(f"/jobs/{copies.ids[0]}")

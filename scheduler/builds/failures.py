"""Adds to a build's failures what its events do not hold: the jobs that failed, and the output of the first."""

import contextlib
from collections.abc import Sequence

from ...common.errors import MatchyardError
from ...common.limits import KIB
from ...protos import jobs_pb2
from ...protos.builds_pb2 import Build, BuildFailure, BuildFile
from ...storage.digests import Digest, digest_function
from ...storage.server import Storage
from ..identity import Requester
from .job_tables import JobTables, StoredJob
from .recording.draft import FAILURES_MAX
from .redaction import without_evident_secrets
from .tool_text import as_on_screen, plain_label

OUTPUT_BYTES = 16 * KIB
FAILED_JOBS_MAX = 200


async def add_jobs(build: Build, jobs: JobTables, instances: Sequence[str], requester: Requester) -> None:
    """In a build without events, each failed job is a failure."""
    chosen = jobs_pb2.JobFilter(groups=[build.id], states=[jobs_pb2.FAILED], instance_names=instances)
    ids = sorted(await jobs.find(chosen, FAILED_JOBS_MAX if build.has_events else 10 * FAILED_JOBS_MAX))
    if not build.has_events:
        failed = await jobs.get(ids[:FAILURES_MAX], requester)
        failed[:1] = await jobs.get([job.id for job in failed[:1]], requester, with_results=True)
        build.details.failures.extend(map(_from_job, failed))
        return
    latest = {(plain_label(job.origin.target), job.origin.mnemonic): job.id for job in await jobs.get(ids, requester)}
    for failure in build.details.failures:
        failure.job_id = latest.get((failure.label, failure.mnemonic), 0)


def _from_job(job: StoredJob) -> BuildFailure:
    origin, progress, result = job.origin, job.progress, job.parsed_result()
    failure = BuildFailure(kind=BuildFailure.JOB, label=origin.target, mnemonic=origin.mnemonic, job_id=job.id)
    # The job's own message may describe bots of other instances.
    failure.message = f"Job {job.id} failed with the reason {jobs_pb2.JobReason.Name(progress.reason)}."  # type: ignore[arg-type]
    if progress.reason == jobs_pb2.NonZeroExitCode:
        failure.message = f"The command exited with code {progress.exit_code}."
    for name in ("stdout", "stderr"):
        if (digest := getattr(result, f"{name}_digest")).size_bytes:
            failure.files.add(
                name=name, digest=digest, digest_function=job.function, instance_name=origin.instance_name
            )
        elif raw := getattr(result, f"{name}_raw"):
            failure.files.add(name=name, text=raw[-OUTPUT_BYTES:].decode(errors="replace"))
    return failure


async def read_output(files: Sequence[BuildFile], storage: Storage, requester: Requester) -> str:
    """The end of those files that can be read."""
    data = b""
    for file in files:
        data += file.text.encode()
        if file.digest.size_bytes and requester.sees(file.instance_name):
            with contextlib.suppress(MatchyardError):
                digest = Digest.from_proto(file.digest, digest_function(file.digest_function))
                async for piece in storage.stream(digest, max(digest.size - OUTPUT_BYTES - 1, 0)):
                    data += piece
    return without_evident_secrets(as_on_screen(last_lines(data)))


def last_lines(data: bytes) -> str:
    if len(data) > OUTPUT_BYTES:
        data = data[-OUTPUT_BYTES:].partition(b"\n")[2] or data[-OUTPUT_BYTES:]
    return data.decode(errors="replace")

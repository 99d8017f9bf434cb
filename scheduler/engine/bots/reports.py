"""Reads what a bot says about a lease, and checks a result before the core hears of it."""

import contextlib

from google.protobuf.message import DecodeError
from google.rpc import status_pb2

from ....common.errors import BadRequest, Code
from ....common.limits import CARRIED_BLOBS_MAX, CARRIED_BYTES_MAX, KIB
from ....common.text import clip
from ....common.units import DURATION_MAX_SECONDS, SIZE_MAX, format_size
from ....protos import bots_pb2, dialect, reports_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs
from ....storage.server import Purpose
from ...core.model import UNMEASURED, Bot, Lease, LeaseState, Outcome, Report, Usage
from ..state.encoding import origin_of
from ..state.job_record import AnyJob
from ..state.resources import StorageCalls
from .leases import set_time

MESSAGE_CHARS_MAX = 4000
RESENDS_MAX = 20
# A larger result most likely has to be checked in steps, and would then be parsed twice.
PLAIN_RESULT_BYTES_MAX = 16 * KIB
_CODES = frozenset(Code)


def read_plain_completion(reported: bots_pb2.Lease, lease: Lease, storage: StorageCalls, now: float) -> Report | None:
    """What `read_completion` gives for a command that has succeeded, if that needs no wait for the storage."""
    job, status = lease.job, reported.status
    if reported.state != bots_pb2.COMPLETED or status.code or status.details or reported.HasField("inline_assignment"):
        return None
    if len(reported.result.value) > PLAIN_RESULT_BYTES_MAX:
        return None
    try:
        result = _result(reported, job)
        if result.exit_code or not storage.has_outputs_at_hand(result, job.request.action.function):
            return None
    except BadRequest:
        return None
    _stamp(result.execution_metadata, job, now)
    return Report(lease.id, LeaseState.COMPLETED, Outcome(Code.OK, "", 0, result), usage=read_usage(reported))


async def read_completion(reported: bots_pb2.Lease, lease: Lease, storage: StorageCalls, now: float) -> Report:
    """A result that cannot be right counts as the bot's failure, so the job is tried elsewhere.

    This raises `Exhausted` or `Unavailable` if the result has to wait for the storage.
    """
    status, job = reported.status, lease.job
    code = status.code if status.code in _CODES else Code.UNKNOWN
    if code and (code != Code.DEADLINE_EXCEEDED or not reported.result.type_url):
        handed_back = code == Code.ABORTED and any(d.Is(reports_pb2.HandBack.DESCRIPTOR) for d in status.details)
        message = status.message[:MESSAGE_CHARS_MAX] or f"the bot reported {Code(code).name}"
        kept = status_pb2.Status(code=code, message=message, details=status.details)
        partial = await read_partial_result(reported, job, lease.bot, storage, now)
        return Report(lease.id, LeaseState.COMPLETED, Outcome(code, message, None, partial, kept), handed_back)
    try:
        result = await _checked_result(reported, job, lease.bot, storage)
    except BadRequest as error:
        return Report(lease.id, LeaseState.COMPLETED, _unusable(error))
    except MissingBlobs as error:
        return _without_outputs(reported, lease, error, storage.max_bytes)
    _stamp(result.execution_metadata, job, now)
    if code:
        outcome = Outcome(code, status.message[:MESSAGE_CHARS_MAX] or "the action timed out", None, result)
    else:
        is_pretended = any(detail.Is(reports_pb2.NotRun.DESCRIPTOR) for detail in status.details)
        outcome = Outcome(Code.OK, "", result.exit_code, result, is_pretended=is_pretended)
    return Report(lease.id, LeaseState.COMPLETED, outcome)


def _unusable(error: Exception) -> Outcome:
    return Outcome(Code.INTERNAL, f"the bot's result is unusable: {error}")


def _without_outputs(reported: bots_pb2.Lease, lease: Lease, error: MissingBlobs, store_bytes: int) -> Report:
    """For a result whose outputs the store lacks. The command runs again only if nothing else can bring them back."""
    can_resend = lease.bot.offer.keeps_results
    if can_resend and lease.resends < RESENDS_MAX:
        holdup = "its command has ended, and the bot uploads outputs that were evicted"
        return Report(lease.id, LeaseState.ACTIVE, is_put_off=True, lacks_outputs=True, holdup=holdup)
    result = _result(reported, lease.job)
    named = [result.stdout_digest, result.stderr_digest, *(file.digest for file in result.output_files)]
    size = sum({digest.hash: digest.size_bytes for digest in named}.values())
    if reported.status.code == Code.DEADLINE_EXCEEDED:
        outcome = Outcome(Code.DEADLINE_EXCEEDED, "the action timed out, and the store could not keep its outputs")
    elif can_resend or size > store_bytes:
        cause = f"the store, of {format_size(store_bytes)}, cannot hold all of the outputs at once: raise --max-storage"
        outcome = Outcome(Code.FAILED_PRECONDITION, cause)
    else:
        outcome = _unusable(error)
    return Report(lease.id, LeaseState.COMPLETED, outcome)


async def read_partial_result(
    reported: bots_pb2.Lease, job: AnyJob, bot: Bot, storage: StorageCalls, now: float
) -> re_pb.ActionResult | None:
    """What a command wrote before it was stopped or failed, if the bot sent that and it is all in the store."""
    if not reported.result.value:
        return None
    try:
        result = await _checked_result(reported, job, bot, storage)
    except (BadRequest, MissingBlobs):
        return None
    _stamp(result.execution_metadata, job, now)
    return result


def read_progress(reported: bots_pb2.Lease) -> Report:
    """For a lease that has not ended."""
    if not reported.HasField("inline_assignment"):
        return Report(reported.id, reported.state)
    running = reports_pb2.Running()
    with contextlib.suppress(DecodeError):
        reported.inline_assignment.Unpack(running)
    return Report(
        reported.id,
        reported.state,
        running_seconds=running.seconds,
        grace_seconds=running.grace_seconds,
        holdup=clip(running.holdup, 1000) if running.holdup else "",
    )


def read_usage(reported: bots_pb2.Lease) -> Usage:
    """Figures that cannot be right are left out, since the result is good without them."""
    if not reported.HasField("requirements"):
        return UNMEASURED
    said = {config.key: config.value for config in reported.requirements.configs}
    if (killer := said.get(dialect.MEMORY_KILL, "")) not in (dialect.KILLED_BY_BOT, dialect.KILLED_BY_KERNEL):
        killer = ""
    try:
        seconds, size = float(said[dialect.CPU_SECONDS]), int(said[dialect.PEAK_MEMORY_BYTES])
    except (KeyError, ValueError):
        return Usage(killer=killer)
    is_possible = 0 <= seconds <= DURATION_MAX_SECONDS and 0 <= size <= SIZE_MAX
    return Usage(seconds, size, killer) if is_possible else Usage(killer=killer)


def reported_job_id(reported: bots_pb2.Lease) -> int:
    """0 unless the bot names one."""
    text = next((config.value for config in reported.requirements.configs if config.key == dialect.JOB_ID), "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0


async def _checked_result(reported: bots_pb2.Lease, job: AnyJob, bot: Bot, storage: StorageCalls) -> re_pb.ActionResult:
    result = _result(reported, job)
    if bot.offer.carries_blobs and reported.HasField("inline_assignment"):
        await storage.write_verified(_carried(reported, job), lambda: Purpose.RESULT)
    if missing := await storage.missing_outputs(result, job.request.action.function):
        raise MissingBlobs(missing)
    return result


def _result(reported: bots_pb2.Lease, job: AnyJob) -> re_pb.ActionResult:
    kind = reported.result.type_url.rpartition("/")[2]
    if kind != re_pb.ActionResult.DESCRIPTOR.full_name and (kind or not origin_of(job).dummy):
        raise BadRequest(f"it is {clip(kind) or 'absent'}, and not an ActionResult")
    try:
        return re_pb.ActionResult.FromString(reported.result.value)
    except DecodeError:
        raise BadRequest("it is not a valid ActionResult") from None


def _carried(reported: bots_pb2.Lease, job: AnyJob) -> dict[Digest, bytes]:
    try:
        blobs = reports_pb2.CarriedBlobs.FromString(reported.inline_assignment.value).blobs
    except DecodeError:
        raise BadRequest("the blobs that came with it cannot be read") from None
    if len(blobs) > CARRIED_BLOBS_MAX or sum(map(len, blobs)) > CARRIED_BYTES_MAX:
        raise BadRequest(f"it carries over {CARRIED_BLOBS_MAX} blobs or {CARRIED_BYTES_MAX:,} bytes")
    return {Digest.of(data, job.request.action.function): data for data in blobs}


def _stamp(metadata: re_pb.ExecutedActionMetadata, job: AnyJob, now: float) -> None:
    metadata.worker = metadata.worker or job.attempts[-1].bot_id
    set_time(metadata.queued_timestamp, job.submitted_at)
    if not metadata.HasField("worker_start_timestamp"):
        set_time(metadata.worker_start_timestamp, job.attempts[-1].started_at)
    if not metadata.HasField("worker_completed_timestamp"):
        set_time(metadata.worker_completed_timestamp, now)

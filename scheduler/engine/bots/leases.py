"""Leases on the wire: what a bot is told, and what its reports mean."""

import contextlib

from google.protobuf.message import DecodeError
from google.protobuf.timestamp_pb2 import Timestamp
from google.rpc import status_pb2

from ....common.errors import BadRequest, Code, Exhausted
from ....common.limits import CARRIED_BLOBS_MAX, CARRIED_BYTES_MAX
from ....common.text import clip
from ....protos import bots_pb2, dialect, reports_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest, MissingBlobs
from ....storage.server import Storage
from ...core.model import Bot, Job, Lease, LeaseState, Outcome, Report
from ..state.encoding import Work
from .lease_needs import add_needs, set_payload

MESSAGE_CHARS_MAX = 4000
# A larger Action is repeated as its digest, so that a reply with all of a bot's leases still fits a message.
REPEATED_ACTION_BYTES_MAX = 1024
_CODES = frozenset(Code)


def set_time(timestamp: Timestamp, at: float) -> None:
    timestamp.seconds, timestamp.nanos = int(at), int(at % 1 * 1e9)


def add_lease(session: bots_pb2.BotSession, lease: Lease, content: Storage) -> int:
    """Returns about how many bytes that took, for a new lease."""
    message = session.leases.add(id=lease.id, state=lease.state)
    # Our bots keep what they were told. Others, such as buildbox-worker, take each reply as their whole state.
    if lease.state != LeaseState.PENDING and lease.bot.offer.holds_while_busy:
        return 0
    job = lease.job
    work: Work = job.payload
    origin = work.read_origin()
    is_new = lease.state == LeaseState.PENDING
    if is_new or work.digest.size <= REPEATED_ACTION_BYTES_MAX:
        set_payload(message, origin)
    else:
        message.payload.Pack(origin.spec.action_digest)
    add_needs(message, lease)
    configs = message.requirements.configs
    configs.add(key=dialect.JOB_ID, value=str(job.id))
    configs.add(key=dialect.ACTION_DIGEST, value=f"{work.digest.hash}/{work.digest.size}")
    configs.add(key=dialect.INSTANCE, value=job.demand.instance)
    configs.add(key=dialect.DIGEST_FUNCTION, value=job.demand.function)
    if job.submitted:
        configs.add(key=dialect.SUBMITTED, value="true")
    for label, handle in lease.devices.items():
        message.requirements.devices.add(handle=label).properties.add(key=dialect.DEVICE_ID, value=handle)
    if not is_new:
        return 0
    if not lease.bot.offer.carries_blobs:
        return work.digest.size
    configs.add(key=dialect.CARRY_BLOBS, value="true")
    action = re_pb.Action.FromString(origin.action)
    wanted = [
        Digest(d.hash, d.size_bytes, work.digest.function) for d in (action.command_digest, action.input_root_digest)
    ]
    message.inline_assignment.Pack(reports_pb2.CarriedBlobs(blobs=filter(None, map(content.messages.at_hand, wanted))))
    return message.ByteSize()


async def read_completion(reported: bots_pb2.Lease, lease: Lease, content: Storage, now: float) -> Report:
    """A result that cannot be right counts as the bot's failure, so the job is tried elsewhere."""
    status, work = reported.status, lease.job.payload
    code = status.code if status.code in _CODES else Code.UNKNOWN
    if code and (code != Code.DEADLINE_EXCEEDED or not reported.result.type_url):
        handed_back = code == Code.ABORTED and any(d.Is(reports_pb2.HandBack.DESCRIPTOR) for d in status.details)
        message = status.message[:MESSAGE_CHARS_MAX] or f"the bot reported {Code(code).name}"
        kept = status_pb2.Status(code=code, message=message, details=status.details)
        partial = await read_partial_result(reported, lease.job, lease.bot, content, now)
        return Report(lease.id, LeaseState.COMPLETED, Outcome(code, message, None, partial, kept), handed_back)
    try:
        result = await _checked_result(reported, work, lease.bot, content)
    except (BadRequest, MissingBlobs) as error:
        return Report(lease.id, LeaseState.COMPLETED, Outcome(Code.INTERNAL, f"the bot's result is unusable: {error}"))
    except Exhausted as error:
        return Report(lease.id, LeaseState.COMPLETED, Outcome(error.code, str(error)))
    if any(detail.Is(reports_pb2.NotRun.DESCRIPTOR) for detail in status.details):
        work.cacheable = False
    _stamp(result.execution_metadata, lease.job, now)
    if code:
        outcome = Outcome(code, status.message[:MESSAGE_CHARS_MAX] or "the action timed out", None, result)
    else:
        outcome = Outcome(Code.OK, "", result.exit_code, result)
    return Report(lease.id, LeaseState.COMPLETED, outcome)


async def read_partial_result(
    reported: bots_pb2.Lease, job: Job, bot: Bot, content: Storage, now: float
) -> re_pb.ActionResult | None:
    """What a command wrote before it was stopped or failed, if the bot sent that and it is all in the store."""
    if not reported.result.value:
        return None
    try:
        result = await _checked_result(reported, job.payload, bot, content)
    except (BadRequest, MissingBlobs, Exhausted):
        return None
    _stamp(result.execution_metadata, job, now)
    return result


def read_progress(reported: bots_pb2.Lease) -> Report:
    """For a lease that has not ended."""
    running = reports_pb2.Running()
    with contextlib.suppress(DecodeError):
        reported.inline_assignment.Unpack(running)
    return Report(reported.id, reported.state, running_seconds=running.seconds, grace_seconds=running.grace_seconds)


def reported_job_id(reported: bots_pb2.Lease) -> int:
    """0 unless the bot names one."""
    text = next((config.value for config in reported.requirements.configs if config.key == dialect.JOB_ID), "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0


async def _checked_result(reported: bots_pb2.Lease, work: Work, bot: Bot, content: Storage) -> re_pb.ActionResult:
    result = _result(reported, work)
    if bot.offer.carries_blobs and reported.HasField("inline_assignment"):
        await content.write_verified(_carried(reported, work))
    if missing := await content.missing_outputs(result, work.digest.function):
        raise MissingBlobs(missing)
    return result


def _result(reported: bots_pb2.Lease, work: Work) -> re_pb.ActionResult:
    kind = reported.result.type_url.rpartition("/")[2]
    if kind != re_pb.ActionResult.DESCRIPTOR.full_name and (kind or not work.read_origin().dummy):
        raise BadRequest(f"it is {clip(kind) or 'absent'}, and not an ActionResult")
    try:
        return re_pb.ActionResult.FromString(reported.result.value)
    except DecodeError:
        raise BadRequest("it is not a valid ActionResult") from None


def _carried(reported: bots_pb2.Lease, work: Work) -> dict[Digest, bytes]:
    try:
        blobs = reports_pb2.CarriedBlobs.FromString(reported.inline_assignment.value).blobs
    except DecodeError:
        raise BadRequest("the blobs that came with it cannot be read") from None
    if len(blobs) > CARRIED_BLOBS_MAX or sum(map(len, blobs)) > CARRIED_BYTES_MAX:
        raise BadRequest(f"it carries over {CARRIED_BLOBS_MAX} blobs or {CARRIED_BYTES_MAX:,} bytes")
    return {Digest.of(data, work.digest.function): data for data in blobs}


def _stamp(metadata: re_pb.ExecutedActionMetadata, job: Job, now: float) -> None:
    metadata.worker = metadata.worker or job.attempts[-1].bot_id
    set_time(metadata.queued_timestamp, job.submitted_at)
    if not metadata.HasField("worker_start_timestamp"):
        set_time(metadata.worker_start_timestamp, job.attempts[-1].started_at)
    if not metadata.HasField("worker_completed_timestamp"):
        set_time(metadata.worker_completed_timestamp, now)

"""Leases on the wire: what a bot is told, and what its reports mean."""

from google.protobuf.message import DecodeError
from google.protobuf.timestamp_pb2 import Timestamp
from google.rpc import status_pb2

from ...common.errors import BadRequest, Code, Exhausted
from ...common.limits import CARRIED_BLOBS_MAX, CARRIED_BYTES_MAX
from ...common.text import clip
from ...protos import bots_pb2, dialect, reports_pb2
from ...protos import remote_execution_pb2 as re_pb
from ...storage.digests import Digest, MissingBlobs
from ..content import Content
from ..core.model import Lease, LeaseState, Outcome, Report
from ..store.records import Work

MESSAGE_CHARS_MAX = 4000
_ACTION_URL = f"type.googleapis.com/{re_pb.Action.DESCRIPTOR.full_name}"
_CODES = frozenset(Code)


def set_time(timestamp: Timestamp, at: float) -> None:
    timestamp.seconds, timestamp.nanos = int(at), int(at % 1 * 1e9)


def add_lease(session: bots_pb2.BotSession, lease: Lease, content: Content) -> int:
    """Returns about how many bytes that took."""
    message = session.leases.add(id=lease.id, state=lease.state)
    # Our bots keep what they were told. Others, such as buildbox-worker, take each reply as their whole state.
    if lease.state != LeaseState.PENDING and lease.bot.offer.holds_while_busy:
        return 0
    job = lease.job
    work: Work = job.payload
    message.payload.type_url, message.payload.value = _ACTION_URL, work.read_origin().action
    configs = message.requirements.configs
    configs.add(key=dialect.JOB_ID, value=str(job.id))
    configs.add(key=dialect.ACTION_DIGEST, value=f"{work.digest.hash}/{work.digest.size}")
    configs.add(key=dialect.INSTANCE, value=job.demand.instance)
    configs.add(key=dialect.DIGEST_FUNCTION, value=job.demand.function)
    if job.submitted:
        configs.add(key=dialect.SUBMITTED, value="true")
    for label, handle in lease.devices.items():
        message.requirements.devices.add(handle=label).properties.add(key=dialect.DEVICE_ID, value=handle)
    if not lease.bot.offer.carries_blobs:
        return work.digest.size
    configs.add(key=dialect.CARRY_BLOBS, value="true")
    action = re_pb.Action.FromString(message.payload.value)
    wanted = [
        Digest(d.hash, d.size_bytes, work.digest.function) for d in (action.command_digest, action.input_root_digest)
    ]
    message.inline_assignment.Pack(reports_pb2.CarriedBlobs(blobs=filter(None, map(content.messages.at_hand, wanted))))
    return message.ByteSize()


async def read_completion(reported: bots_pb2.Lease, lease: Lease, content: Content, now: float) -> Report:
    """A result that cannot be right counts as the bot's failure, so the job is tried elsewhere."""
    status, work = reported.status, lease.job.payload
    code = status.code if status.code in _CODES else Code.UNKNOWN
    if code and (code != Code.DEADLINE_EXCEEDED or not reported.result.type_url):
        handed_back = code == Code.ABORTED and any(d.Is(reports_pb2.HandBack.DESCRIPTOR) for d in status.details)
        message = status.message[:MESSAGE_CHARS_MAX] or f"the bot reported {Code(code).name}"
        kept = status_pb2.Status(code=code, message=message, details=status.details)
        return Report(lease.id, LeaseState.COMPLETED, Outcome(code, message, status=kept), handed_back)
    try:
        result = _result(reported, work)
        if lease.bot.offer.carries_blobs and reported.HasField("inline_assignment"):
            await content.write_verified(_carried(reported, work))
        if missing := await content.missing_outputs(result, work.digest.function):
            raise MissingBlobs(missing)
    except (BadRequest, MissingBlobs) as error:
        return Report(lease.id, LeaseState.COMPLETED, Outcome(Code.INTERNAL, f"the bot's result is unusable: {error}"))
    except Exhausted as error:
        return Report(lease.id, LeaseState.COMPLETED, Outcome(error.code, str(error)))
    if any(detail.Is(reports_pb2.NotRun.DESCRIPTOR) for detail in status.details):
        work.cacheable = False
    _stamp(result.execution_metadata, lease, now)
    if code:
        outcome = Outcome(code, status.message[:MESSAGE_CHARS_MAX] or "the action timed out", None, result)
    else:
        outcome = Outcome(Code.OK, "", result.exit_code, result)
    return Report(lease.id, LeaseState.COMPLETED, outcome)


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


def _stamp(metadata: re_pb.ExecutedActionMetadata, lease: Lease, now: float) -> None:
    metadata.worker = metadata.worker or lease.bot.id
    set_time(metadata.queued_timestamp, lease.job.submitted_at)
    if not metadata.HasField("worker_start_timestamp"):
        set_time(metadata.worker_start_timestamp, lease.job.attempts[-1].started_at)
    if not metadata.HasField("worker_completed_timestamp"):
        set_time(metadata.worker_completed_timestamp, now)

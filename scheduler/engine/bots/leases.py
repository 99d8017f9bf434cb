"""Writes a lease into the reply to a bot."""

from functools import lru_cache

from google.protobuf.timestamp_pb2 import Timestamp

from ....protos import bots_pb2, dialect, reports_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import Digest
from ...core.model import Lease, LeaseState
from ..state.encoding import origin_of
from ..state.resources import StorageCalls
from .lease_needs import add_needs, set_payload

# A larger Action is repeated as its digest, so that a reply with all of a bot's leases still fits a message.
REPEATED_ACTION_BYTES_MAX = 1024


def set_time(timestamp: Timestamp, at: float) -> None:
    timestamp.seconds, timestamp.nanos = int(at), int(at % 1 * 1e9)


@lru_cache(maxsize=1024)
def _common_configs(instance: str, function: str, is_submitted: bool, store_bytes: int | None) -> bytes:
    """A serialized Lease with the settings that many jobs share. With `store_bytes`, the lease carries blobs."""
    message = bots_pb2.Lease()
    configs = message.requirements.configs
    configs.add(key=dialect.INSTANCE, value=instance)
    configs.add(key=dialect.DIGEST_FUNCTION, value=function)
    if is_submitted:
        configs.add(key=dialect.SUBMITTED, value="true")
    if store_bytes is not None:
        configs.add(key=dialect.CARRY_BLOBS, value="true")
        configs.add(key=dialect.STORE_BYTES, value=str(store_bytes))
    return message.SerializeToString()


def add_lease(session: bots_pb2.BotSession, lease: Lease, storage: StorageCalls) -> int:
    """Returns about how many bytes that took, for a new lease."""
    message = session.leases.add(id=lease.id, state=lease.state)
    is_new = lease.state == LeaseState.PENDING
    # Our bots keep what they were told. Others, such as buildbox-worker, take each reply as their whole state.
    if not is_new and lease.bot.offer.holds_while_busy:
        return 0
    if not is_new and lease.message:
        message.MergeFromString(lease.message)
        message.state = lease.state  # type: ignore[assignment]
        return 0
    job = lease.job
    origin = origin_of(job)
    if is_new or job.request.action.size <= REPEATED_ACTION_BYTES_MAX:
        set_payload(message, origin)
    else:
        message.payload.Pack(origin.spec.action_digest)
    add_needs(message, lease)
    store_bytes = storage.max_bytes if is_new and lease.bot.offer.carries_blobs else None
    message.MergeFromString(_common_configs(job.demand.instance, job.demand.function, job.submitted, store_bytes))
    configs = message.requirements.configs
    configs.add(key=dialect.JOB_ID, value=str(job.id))
    configs.add(key=dialect.ACTION_DIGEST, value=f"{job.request.action.hash}/{job.request.action.size}")
    for label, handle in lease.devices.items():
        message.requirements.devices.add(handle=label).properties.add(key=dialect.DEVICE_ID, value=handle)
    if not is_new:
        return 0
    if not lease.bot.offer.carries_blobs:
        if not lease.bot.offer.holds_while_busy and job.request.action.size <= REPEATED_ACTION_BYTES_MAX:
            lease.message = message.SerializeToString()
        return job.request.action.size
    action = re_pb.Action.FromString(origin.action)
    wanted = [
        Digest(d.hash, d.size_bytes, job.request.action.function)
        for d in (action.command_digest, action.input_root_digest)
    ]
    message.inline_assignment.Pack(reports_pb2.CarriedBlobs(blobs=storage.take_for_lease(*wanted)))
    return message.ByteSize()

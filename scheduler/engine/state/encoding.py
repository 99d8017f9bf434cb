"""The core's objects to stored bytes, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ....common.needs.language import Needs
from ....common.needs.vocabulary import Vocabulary
from ....protos import bots_pb2, records_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import FUNCTION_NAMES, Digest, digest_function
from ...core.model import (
    Attempt,
    Availability,
    Bot,
    BotStatus,
    Caller,
    Demand,
    Hold,
    Holds,
    Job,
    Outcome,
    Reason,
    Reservation,
    State,
)
from ...core.offers import Offer, parse_offer

NeedsReader = Callable[[re_pb.Platform], Needs]


@dataclass(slots=True)
class Work:
    """A job's `payload`. An outcome's `result` is an ActionResult, and its `status` a google.rpc.Status."""

    origin: bytes
    digest: Digest
    cacheable: bool
    pin: Any = None
    # What has been done about it so far.
    is_stored: bool = False
    leases_counted: int = 0
    has_ended: bool = False

    def read_origin(self) -> records_pb2.JobOrigin:
        return records_pb2.JobOrigin.FromString(self.origin)


def action_key(instance: str, action: Digest) -> str:
    """Equal for requests that may share a run or a cached result."""
    return f"{action} {instance}"


# Jobs with equal demands share one object.
_demand = lru_cache(maxsize=4096)(Demand)


def new_job(job_id: int, origin: records_pb2.JobOrigin, needs: Needs) -> Job:
    """The job as it arrived. New and restored jobs both come from here, so they cannot differ."""
    spec, instance, cacheable = origin.spec, origin.instance_name, origin.cacheable
    digest = Digest(spec.action_digest.hash, spec.action_digest.size_bytes, digest_function(spec.digest_function))
    function = FUNCTION_NAMES[digest.function]
    job = Job(
        job_id,
        _demand(needs, instance, function),
        origin.submitted_at,
        origin.user,
        spec.group,
        spec.priority,
        target=origin.target,
        mnemonic=origin.mnemonic,
        payload=Work(origin.SerializeToString(), digest, cacheable),
    )
    timeout = re_pb.Action.FromString(origin.action).timeout
    job.timeout = timeout.seconds + timeout.nanos / 1e9 or job.timeout
    if origin.submitted:
        needs = needs.on_bots(spec.bots) if spec.bots else needs
        job.demand = _demand(needs, instance, function, spec.exclusive, spec.reservation)
        job.submitted, job.attempts_max = True, spec.max_attempts
        job.deadline = spec.start_within_seconds and origin.submitted_at + spec.start_within_seconds
        job.after, job.after_any, job.follows = tuple(spec.after), tuple(spec.after_any), spec.follows
        job.batch_id, job.stop_after_failures, job.line = origin.batch_id, spec.stop_after_failures, spec.line
    elif cacheable:
        job.merge_key = action_key(instance, digest)
    return job


def progress_of(job: Job) -> records_pb2.JobProgress:
    progress = records_pb2.JobProgress(state=job.state, priority=job.priority, notes=job.demand.needs.notes)
    for attempt in job.attempts:
        progress.attempts.add(
            bot=attempt.bot_id,
            lease_id=attempt.lease_id,
            started_at=attempt.started_at,
            ended_at=attempt.ended_at,
            cause=attempt.cause,
            devices=attempt.devices or None,
            handed_back=attempt.handed_back,
            launch_failed=attempt.launch_failed,
        )
    for caller in job.callers:
        progress.callers.add(
            token=caller.token,
            user=caller.user,
            detached=caller.detached,
            cancelled=caller.cancelled,
            deleted=caller.deleted,
            inline=caller.inline,
        )
    if outcome := job.outcome:
        progress.reason, progress.ended_at, progress.cached = job.end_reason, job.ended_at, outcome.cached
        if outcome.exit_code is not None:
            progress.exit_code = outcome.exit_code
        if outcome.status is not None:
            progress.status.CopyFrom(outcome.status)
        elif outcome.code:
            progress.status.code, progress.status.message = outcome.code, outcome.message
    return progress


def decode_job(
    job_id: int, origin: bytes, progress: bytes, result: bytes | None, read_needs: NeedsReader | None = None
) -> Job:
    """Only a job that will be scheduled again needs `read_needs`."""
    arrived, stored = records_pb2.JobOrigin.FromString(origin), records_pb2.JobProgress.FromString(progress)
    job = new_job(job_id, arrived, read_needs(arrived.needs) if read_needs else Needs(notes=tuple(stored.notes)))
    job.state, job.priority = State(stored.state), stored.priority
    job.attempts = tuple(
        Attempt(a.bot, a.lease_id, a.started_at, dict(a.devices), a.ended_at, a.cause, a.handed_back, a.launch_failed)
        for a in stored.attempts
    )
    job.callers = tuple(
        Caller(c.token, c.user, c.detached, cancelled=c.cancelled, deleted=c.deleted, inline=c.inline)
        for c in stored.callers
    )
    if job.state in (State.PENDING, State.RUNNING):
        job.payload.is_stored = True
        return job
    # If it is stored again, that is not to put its old result back into the cache.
    job.payload.has_ended, job.payload.cacheable = True, False
    job.end_reason, job.ended_at = Reason(stored.reason), stored.ended_at
    job.outcome = Outcome(
        stored.status.code,
        stored.status.message,
        stored.exit_code if stored.HasField("exit_code") else None,
        None if result is None else re_pb.ActionResult.FromString(result),
        stored.status if stored.status.code else None,
        stored.cached,
    )
    return job


def read_offer(worker: bots_pb2.Worker, vocabulary: Vocabulary) -> Offer:
    devices = [(device.handle, [(p.key, p.value) for p in device.properties]) for device in worker.devices]
    host = [*(devices[0][1] if devices else ()), *((p.key, p.value) for p in worker.properties)]
    configs = [(config.key, config.value) for config in worker.configs]
    return parse_offer(host, vocabulary, devices[1:], configs, worker.SerializeToString())


def encode_bot(bot: Bot) -> bytes:
    return records_pb2.Bot(
        instance_name=bot.instance,
        worker=bot.offer.source,
        session=bot.session,
        status=bot.status,
        version=bot.version,
        owner=bot.owner,
        last_seen=bot.last_seen,
        clashed_at=bot.clashed_at,
    ).SerializeToString()


def decode_bot(bot_id: str, data: bytes, vocabulary: Vocabulary) -> Bot:
    stored = records_pb2.Bot.FromString(data)
    offer = read_offer(bots_pb2.Worker.FromString(stored.worker), vocabulary)
    status = BotStatus(stored.status)
    bot = Bot(bot_id, stored.instance_name, offer, stored.session, status, stored.version, stored.owner)
    bot.last_seen, bot.clashed_at = stored.last_seen, stored.clashed_at
    return bot


def encode_holds(holds: Holds) -> bytes:
    stored = records_pb2.Holds()
    if holds.bot:
        stored.bot.kind, stored.bot.reason = holds.bot
    for handle, hold in holds.devices.items():
        stored.devices[handle].kind, stored.devices[handle].reason = hold
    if holds.reservation:
        stored.reservation, stored.reserved_until = holds.reservation
    return stored.SerializeToString()


def decode_holds(data: bytes) -> Holds:
    stored = records_pb2.Holds.FromString(data)
    return Holds(
        Hold(Availability(stored.bot.kind), stored.bot.reason) if stored.HasField("bot") else None,
        {handle: Hold(Availability(hold.kind), hold.reason) for handle, hold in stored.devices.items()},
        Reservation(stored.reservation, stored.reserved_until) if stored.reservation else None,
    )

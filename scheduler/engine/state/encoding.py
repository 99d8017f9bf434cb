"""Turns the core's objects into the messages that are stored, and back."""

import hashlib
from functools import lru_cache

from ....common.needs.language import Needs
from ....common.needs.vocabulary import Vocabulary
from ....protos import bots_pb2, jobs_pb2, records_pb2
from ....protos import remote_execution_pb2 as re_pb
from ....storage.digests import FUNCTION_NAMES, Digest, digest_function
from ...core.model import (
    Attempt,
    Availability,
    AwaitedRestart,
    Bot,
    BotStatus,
    Caller,
    Demand,
    DeviceReservation,
    Estimate,
    EstimateKey,
    Hold,
    Holds,
    Job,
    Logs,
    MissingDevice,
    Outcome,
    Reason,
    Request,
    Reservation,
    State,
    Usage,
    start_by,
)
from ...core.offers import Offer, parse_offer
from ...core.scaling.entries import Phase, StartedBot
from ...database.history import JobRow
from .job_record import AnyJob, JobRecord
from .worker_keys import worker_key


def merge_key(instance: str, action: Digest) -> str:
    """Equal for Execute calls that may share one run."""
    return f"{action} {instance}"


def origin_of(job: AnyJob) -> records_pb2.JobOrigin:
    return records_pb2.JobOrigin.FromString(job.request.origin)


def _request(origin: records_pb2.JobOrigin, data: bytes) -> Request:
    digest, function = origin.spec.action_digest, digest_function(origin.spec.digest_function)
    return Request(Digest(digest.hash, digest.size_bytes, function), origin.cacheable, data)


def _deadline(origin: records_pb2.JobOrigin) -> float:
    return origin.spec.start_within_seconds and origin.submitted_at + origin.spec.start_within_seconds


# Jobs with equal demands share one object, which saves 88 bytes for each.
_demand = lru_cache(maxsize=4096)(Demand)


def new_job(job_id: int, origin: records_pb2.JobOrigin, needs: Needs) -> Job:
    """The job as it arrived. New and restored jobs both come from here, so they cannot differ."""
    spec, instance, request = origin.spec, origin.instance_name, _request(origin, origin.SerializeToString())
    function = FUNCTION_NAMES[request.action.function]
    job = Job(
        job_id,
        _demand(needs, instance, function),
        origin.submitted_at,
        origin.user,
        spec.group,
        spec.priority,
        target=origin.target,
        mnemonic=origin.mnemonic,
        request=request,
    )
    timeout = re_pb.Action.FromString(origin.action).timeout
    job.timeout = timeout.seconds + timeout.nanos / 1e9 or job.timeout
    if origin.submitted:
        needs = needs.on_bots(spec.bots) if spec.bots else needs
        job.demand = _demand(needs, instance, function, spec.exclusive, spec.reservation)
        job.submitted, job.attempts_max = True, spec.max_attempts
        job.deadline = _deadline(origin)
        job.after, job.after_any, job.follows = tuple(spec.after), tuple(spec.after_any), spec.follows
        job.batch_id, job.stop_after_failures, job.rollout = origin.batch_id, spec.stop_after_failures, spec.line
        if spec.input_from and not origin.HasField("unmerged_action"):
            job.input_from = tuple(dict.fromkeys(other for given in spec.input_from for other in given.jobs))
        job.retries, job.max_running, job.preemptible = spec.retries, spec.max_running, spec.preemptible
        job.restart_seconds = spec.await_restart_seconds
    else:
        job.merge_key = merge_key(instance, request.action) if request.cacheable else ""
        job.worker_key = worker_key(origin, needs)
    return job


def progress_of(job: AnyJob) -> records_pb2.JobProgress:
    """Each field that is set costs time, even to its default. So those that are mostly empty are looked at first."""
    progress = records_pb2.JobProgress(state=job.state)
    if job.priority:
        progress.priority = job.priority
    if notes := job.notes:
        progress.notes.extend(notes)
    if job.ready_at:
        progress.ready_at = job.ready_at
    for attempt in job.attempts:
        _write_attempt(attempt, progress.attempts.add())
        if attempt.retried or attempt.preempted_for:
            _add_rerun(progress, attempt)
    for caller in job.callers:
        stored = progress.callers.add(token=caller.token, user=caller.user)
        if caller.detached or caller.cancelled or caller.deleted or caller.inline:
            stored.detached, stored.cancelled = caller.detached, caller.cancelled
            stored.deleted, stored.inline = caller.deleted, caller.inline
    if isinstance(job, Job) and (restart := job.awaited_restart):
        progress.awaited_restart.CopyFrom(records_pb2.AwaitedRestart(session=restart.session, result=restart.result))
    if outcome := job.outcome:
        progress.reason, progress.ended_at, progress.cached = job.reason, job.ended_at, outcome.cached
        if outcome.exit_code is not None:
            progress.exit_code = outcome.exit_code
        if outcome.status is not None:
            progress.status.CopyFrom(outcome.status)
        elif outcome.code:
            progress.status.code, progress.status.message = outcome.code, outcome.message
        if outcome.instance_message:
            progress.instance_message = outcome.instance_message
    return progress


def _write_attempt(attempt: Attempt, stored: jobs_pb2.Attempt) -> None:
    stored.bot, stored.lease_id, stored.started_at = attempt.bot_id, attempt.lease_id, attempt.started_at
    if attempt.ended_at or attempt.cause:
        stored.ended_at, stored.cause = attempt.ended_at, attempt.cause
    if attempt.devices:
        stored.devices.update(attempt.devices)
    if attempt.handed_back or attempt.launch_failed or attempt.awaited_restart:
        stored.handed_back, stored.launch_failed = attempt.handed_back, attempt.launch_failed
        stored.awaited_restart = attempt.awaited_restart
    cpu_seconds, peak_memory_bytes, killer = attempt.usage
    if cpu_seconds is not None:
        stored.cpu_seconds = cpu_seconds
    if peak_memory_bytes is not None:
        stored.peak_memory_bytes = peak_memory_bytes
    if killer:
        stored.memory_kill = killer
    if attempt.expected_memory:
        stored.expected_memory_bytes = attempt.expected_memory
    if attempt.server_back_at:
        stored.server_back_at = attempt.server_back_at


def _add_rerun(progress: records_pb2.JobProgress, attempt: Attempt) -> None:
    """Completes the last attempt so far. Clients get the attempts, so what they may not see is stored beside them."""
    index = len(progress.attempts) - 1
    progress.attempts[index].retried, progress.attempts[index].preempted = attempt.retried, bool(attempt.preempted_for)
    rerun = progress.reruns.add(attempt=index, preempted_for=attempt.preempted_for)
    if logs := attempt.logs:
        rerun.digest_function = logs.stdout.function
        rerun.logs.extend(digest.to_proto() for digest in logs)


def _attempt(stored: jobs_pb2.Attempt) -> Attempt:
    usage = Usage(
        stored.cpu_seconds if stored.HasField("cpu_seconds") else None,
        stored.peak_memory_bytes if stored.HasField("peak_memory_bytes") else None,
        stored.memory_kill,
    )
    return Attempt(
        stored.bot,
        stored.lease_id,
        stored.started_at,
        dict(stored.devices),
        stored.ended_at,
        stored.cause,
        stored.handed_back,
        stored.launch_failed,
        usage,
        stored.expected_memory_bytes,
        stored.retried,
        awaited_restart=stored.awaited_restart,
        server_back_at=stored.server_back_at,
    )


def _attempts(stored: records_pb2.JobProgress) -> tuple[Attempt, ...]:
    attempts = tuple(map(_attempt, stored.attempts))
    for rerun in stored.reruns:
        attempt, function = attempts[rerun.attempt], digest_function(rerun.digest_function)
        attempt.preempted_for = rerun.preempted_for
        attempt.logs = Logs(*(Digest(one.hash, one.size_bytes, function) for one in rerun.logs)) if rerun.logs else None
    return attempts


def _callers(stored: records_pb2.JobProgress) -> tuple[Caller, ...]:
    return tuple(
        Caller(c.token, c.user, c.detached, cancelled=c.cancelled, deleted=c.deleted, inline=c.inline)
        for c in stored.callers
    )


def decode_job(job_id: int, origin: records_pb2.JobOrigin, progress: bytes, needs: Needs) -> Job:
    """An unfinished job, to be scheduled again."""
    job, stored = new_job(job_id, origin, needs), records_pb2.JobProgress.FromString(progress)
    job.state, job.priority, job.ready_at = State(stored.state), stored.priority, stored.ready_at
    job.attempts, job.callers = _attempts(stored), _callers(stored)
    if stored.HasField("awaited_restart"):
        restart = stored.awaited_restart
        job.awaited_restart = AwaitedRestart(restart.session, restart.result if restart.HasField("result") else None)
    return job


def decode_record(row: JobRow) -> JobRecord:
    origin, stored = records_pb2.JobOrigin.FromString(row.origin), records_pb2.JobProgress.FromString(row.progress)
    attempts = _attempts(stored)
    outcome = Outcome(
        stored.status.code,
        stored.status.message,
        stored.exit_code if stored.HasField("exit_code") else None,
        None if row.result is None else re_pb.ActionResult.FromString(row.result),
        stored.status if stored.status.code else None,
        stored.cached,
        instance_message=stored.instance_message,
    )
    return JobRecord(
        id=row.id,
        request=_request(origin, row.origin),
        instance=origin.instance_name,
        user=origin.user,
        priority=stored.priority,
        notes=tuple(stored.notes),
        state=State(stored.state),
        reason=Reason(stored.reason),
        attempts=attempts,
        callers=_callers(stored),
        outcome=None if stored.state in (State.PENDING, State.RUNNING) else outcome,
        submitted_at=origin.submitted_at,
        start_by=start_by(_deadline(origin), origin.submitted_at, attempts, stored.ended_at),
        ready_at=stored.ready_at,
        ended_at=stored.ended_at,
    )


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


def estimate_name(key: EstimateKey) -> str:
    return hashlib.blake2b("\0".join(key).encode(), digest_size=16).hexdigest()


def encode_estimate(key: EstimateKey, estimate: Estimate) -> bytes:
    instance, target, mnemonic = key
    stored = records_pb2.Estimate(instance_name=instance, target=target, mnemonic=mnemonic, **estimate._asdict())
    return stored.SerializeToString()


def decode_estimate(data: bytes) -> tuple[EstimateKey, Estimate]:
    stored = records_pb2.Estimate.FromString(data)
    key = stored.instance_name, stored.target, stored.mnemonic
    return key, Estimate(stored.seconds, stored.memory_bytes, stored.learned_at)


def encode_started_bot(started: StartedBot) -> bytes:
    stored = records_pb2.StartedBot(entry=started.entry, stop=started.stop, phase=started.phase, since=started.since)
    return stored.SerializeToString()


def decode_started_bot(bot_id: str, data: bytes) -> StartedBot:
    stored = records_pb2.StartedBot.FromString(data)
    return StartedBot(bot_id, stored.entry, tuple(stored.stop), Phase(stored.phase), stored.since)


def encode_holds(holds: Holds) -> bytes:
    stored = records_pb2.Holds(instance_name=holds.instance)
    if holds.bot:
        stored.bot.kind, stored.bot.reason = holds.bot
    for handle, hold in holds.devices.items():
        stored.devices[handle].kind, stored.devices[handle].reason = hold
    for handle, device in holds.missing.items():
        missing = stored.missing[handle]
        missing.hardware_id, missing.instance_name, missing.last_seen = device[1:]
        for key, values in device.properties.items():
            missing.properties.add(key=key, values=sorted(values))
    for handle, reservation in holds.reserved_devices.items():
        reserved = stored.reserved_devices[handle]
        reserved.name, reserved.until, reserved.user = reservation
    if holds.reservation:
        stored.reservation, stored.reserved_until = holds.reservation
    return stored.SerializeToString()


def decode_holds(data: bytes) -> Holds:
    stored = records_pb2.Holds.FromString(data)
    return Holds(
        Hold(Availability(stored.bot.kind), stored.bot.reason) if stored.HasField("bot") else None,
        {handle: Hold(Availability(hold.kind), hold.reason) for handle, hold in stored.devices.items()},
        Reservation(stored.reservation, stored.reserved_until) if stored.reservation else None,
        stored.instance_name,
        missing={handle: _missing_device(device) for handle, device in stored.missing.items()},
        reserved_devices={
            handle: DeviceReservation(one.name, one.until, one.user) for handle, one in stored.reserved_devices.items()
        },
    )


def _missing_device(stored: records_pb2.Holds.MissingDevice) -> MissingDevice:
    properties = {one.key: frozenset(one.values) for one in stored.properties}
    return MissingDevice(properties, stored.hardware_id, stored.instance_name, stored.last_seen)

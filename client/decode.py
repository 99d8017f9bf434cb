"""Turns the server's messages into the API's values."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Literal, TypeVar

from ..protos import fleet_pb2, jobs_pb2
from ..protos import remote_execution_pb2 as re_pb
from ..protos.job_phases import PHASES
from ..storage.digests import Digest, Function, digest_function
from .dependencies import InputFrom
from .values import (
    Attempt,
    Availability,
    Bot,
    BotEvent,
    Device,
    Explanation,
    History,
    Job,
    JobState,
    Output,
    Properties,
    Reason,
    Resource,
    Verdict,
)

_Value = TypeVar("_Value", JobState, Reason, Availability)

_STATES: Mapping[int, JobState] = {jobs_pb2.JobState.Value(state.value): state for state in JobState}
_REASONS: Mapping[int, Reason] = {jobs_pb2.JobReason.Value(reason.value): reason for reason in Reason}
_AVAILABILITIES: Mapping[int, Availability] = {
    number: Availability[name] for name, number in fleet_pb2.Availability.items() if number
}
_VERDICTS: Mapping[int, Literal["fits", "busy", "unfit"]] = {0: "fits", 1: "busy", 2: "unfit"}


def _named(number: int, known: Mapping[int, _Value], kind: type[_Value]) -> _Value:
    return known.get(number) or kind(f"UNKNOWN_{number}")


def _reason(number: int) -> Reason | None:
    return _named(number, _REASONS, Reason) if number else None


def _time(seconds: float) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None


def _digest(message: re_pb.Digest, function: Function) -> Digest | None:
    return Digest(message.hash, message.size_bytes, function) if message.hash else None


def needs(platform: re_pb.Platform) -> Properties:
    found: dict[str, tuple[str, ...]] = {}
    for need in platform.properties:
        found[need.name] = (*found.get(need.name, ()), need.value)
    return found


def outputs(result: re_pb.ActionResult, function: Function) -> tuple[Output, ...]:
    links = result.output_symlinks or [*result.output_file_symlinks, *result.output_directory_symlinks]
    found = [Output(link.path, "symlink", target=link.target) for link in links]
    for file in result.output_files:
        found.append(Output(file.path, "file", _digest(file.digest, function), file.is_executable))
    for folder in result.output_directories:
        digest = _digest(folder.root_directory_digest, function) or _digest(folder.tree_digest, function)
        found.append(Output(folder.path, "directory", digest))
    return tuple(sorted(found, key=lambda output: output.path))


def _attempt(message: jobs_pb2.Attempt) -> Attempt:
    return Attempt(
        bot=message.bot,
        started_at=_time(message.started_at),
        ended_at=_time(message.ended_at),
        cause=message.cause,
        devices=dict(sorted(message.devices.items())),
        handed_back=message.handed_back,
        cpu_seconds=message.cpu_seconds if message.HasField("cpu_seconds") else None,
        peak_memory_bytes=message.peak_memory_bytes if message.HasField("peak_memory_bytes") else None,
        killed_for_memory=bool(message.memory_kill),
        expected_memory_bytes=message.expected_memory_bytes or None,
        retried=message.retried,
        preempted=message.preempted,
    )


def job(message: jobs_pb2.Job) -> Job:
    spec = message.spec
    function = digest_function(spec.digest_function)
    return Job(
        id=message.id,
        name=spec.name,
        state=_named(message.state, _STATES, JobState),
        reason=_reason(message.reason),
        message=message.status.message,
        exit_code=message.exit_code if message.HasField("exit_code") else None,
        command=tuple(message.arguments),
        needs=needs(message.needs),
        bot=message.attempts[-1].bot if message.attempts else "",
        attempts=tuple(map(_attempt, message.attempts)),
        user=message.user,
        account=spec.account,
        group=spec.group,
        tags=tuple(spec.tags),
        priority=spec.priority,
        reservation=spec.reservation,
        allowed_bots=tuple(spec.bots),
        exclusive=spec.exclusive,
        retries=spec.retries,
        max_running=spec.max_running or None,
        preemptible=spec.preemptible,
        await_restart=spec.await_restart_seconds or None,
        input_from=tuple(
            InputFrom(tuple(one.jobs), one.folder, one.by_id or len(one.jobs) > 1) for one in spec.input_from
        ),
        sweep={swept.key: swept.value for swept in spec.sweep},
        retry_of=spec.retry_of or None,
        missing_outputs=tuple(message.missing_outputs),
        after=tuple(spec.after),
        after_any=tuple(spec.after_any),
        follows=spec.follows or None,
        instance_name=message.instance_name,
        submitted=message.submitted,
        cached=message.cached,
        submitted_at=_time(message.submitted_at),
        deadline_at=_time(message.deadline_at),
        started_at=_time(message.started_at),
        ended_at=_time(message.ended_at),
        action_digest=Digest(spec.action_digest.hash, spec.action_digest.size_bytes, function),
        outputs=outputs(message.result, function),
        stdout_digest=_digest(message.result.stdout_digest, function),
        stderr_digest=_digest(message.result.stderr_digest, function),
        notes=tuple(message.notes),
        image=message.image,
        env={variable.name: variable.value for variable in message.environment},
        timeout=message.timeout_seconds or None,
        input_digest=_digest(message.input_root_digest, function),
        phases={phase: message.phase_seconds[phase] for phase in PHASES if phase in message.phase_seconds},
    )


def explanation(message: jobs_pb2.Explanation) -> Explanation:
    return Explanation(
        summary=message.summary,
        rows=tuple(
            Verdict(_VERDICTS.get(row.verdict, "unknown"), row.count, row.text, row.key, tuple(row.example_bots))
            for row in message.rows
        ),
        hints=tuple(message.hints),
        jobs_ahead=message.jobs_ahead,
        job_id=message.job_id or None,
        state=_named(message.state, _STATES, JobState) if message.state else None,
        reason=_reason(message.reason),
        notes=tuple(message.notes),
    )


def _properties(messages: Iterable[fleet_pb2.Property]) -> Properties:
    return {message.key: tuple(message.values) for message in messages}


def _device(message: fleet_pb2.AttachedDevice, bot_id: str) -> Device:
    return Device(
        handle=message.handle,
        bot=bot_id,
        hardware_id=message.hardware_id,
        reservation=message.reservation,
        reserved_until=_time(message.reserved_until),
        last_seen_at=_time(message.last_seen_at),
        state=Availability.MISSING if message.last_seen_at else _named(message.state, _AVAILABILITIES, Availability),
        reason=message.reason,
        job_id=message.job_id or None,
        properties=_properties(message.properties),
    )


def bot(message: fleet_pb2.Bot) -> Bot:
    return Bot(
        id=message.id,
        state=_named(message.state, _AVAILABILITIES, Availability),
        reason=message.reason,
        slots=message.slots,
        job_ids=tuple(message.job_ids),
        properties=_properties(message.properties),
        resources={resource.key: Resource(resource.total, resource.used) for resource in message.resources},
        devices=tuple(_device(device, message.id) for device in message.devices),
        missing_devices=tuple(_device(device, message.id) for device in message.missing_devices),
        reservation=message.reservation,
        reserved_until=_time(message.reserved_until),
        instance_name=message.instance_name,
        last_seen_at=_time(message.last_seen_at),
        version=message.version,
        clashed_at=_time(message.clashed_at),
        pull_images=tuple(message.pull_images),
    )


def history(message: fleet_pb2.History) -> History:
    events = (BotEvent(_time(event.at), event.kind, event.detail) for event in message.events)
    return History(tuple(map(job, message.jobs)), tuple(events))

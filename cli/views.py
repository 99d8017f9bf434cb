"""Formats jobs, bots and explanations for a person to read."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

from ..common.needs.masking import masked
from ..common.text import count
from ..common.units import format_duration, format_size
from .output import local_time, print_record, print_table, say

if TYPE_CHECKING:
    from ..client import Attempt, Bot, Device, Explanation, History, InputFrom, Job, OnDemandEntry, Output, Resource

T = TypeVar("T")

# A listing shows these last, so that it leads with what tells bots apart. `fleet show` has everything.
_LONG_PROPERTIES = ("isa", "ISA", "Arch")


def _joined(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _duration(start: datetime | None, end: datetime | None) -> str:
    return format_duration(((end or datetime.now(UTC)) - start).total_seconds()) if start else ""


def _pairs(properties: Mapping[str, Sequence[str]]) -> list[str]:
    return [f"{key}={','.join(values)}" for key, values in sorted(properties.items())]


def outcome(job: "Job") -> str:
    """Returns text such as 'COMPLETED' or 'FAILED (NonZeroExitCode), exit code 3'."""
    text = f"{job.state} ({job.reason})" if job.reason else str(job.state)
    if job.exit_code:
        text += f", exit code {job.exit_code}"
    return f"{text}: {job.message}" if job.message else text


def label(job: "Job") -> str:
    """Returns the job's name and its values in a sweep, as in 'test model=pixel-8 SEED=3'. It may be empty."""
    return " ".join(
        filter(None, [job.name, *(f"{key.rpartition(':')[2]}={value}" for key, value in job.sweep.items())])
    )


def _label_or_command(job: "Job") -> str:
    return label(job) if job.name else f"{label(job)} {shlex.join(job.command)}".lstrip()


def _input_from(given: "InputFrom") -> str:
    assert isinstance(given.jobs, tuple)
    folder = "/".join(filter(None, [given.folder, "ID" * given.by_id]))
    return _joined(given.jobs) + (f" into {folder}" if folder else "")


def leased_devices(attempt: "Attempt") -> str:
    return " ".join(f"{label}={handle}" for label, handle in attempt.devices.items())


def print_each(values: Iterable[T], print_one: Callable[[T], None]) -> None:
    """Prints several records with an empty line between them."""
    for index, value in enumerate(values):
        if index:
            say("")
        print_one(value)


def print_explanation(explanation: "Explanation") -> None:
    say(explanation.summary)
    if explanation.rows:
        say("")
        rows = []
        for row in explanation.rows:
            examples = _joined(row.example_bots) + (", …" if 0 < len(row.example_bots) < row.count else "")
            rows.append((row.verdict, row.count, row.key, row.text, examples))
        print_table(("VERDICT", "BOTS", "NEED", "WHY", "WHICH"), rows)
    for hint in explanation.hints:
        if hint not in explanation.summary:
            say(hint)
    if explanation.notes:
        say("")
    for note in explanation.notes:
        say(note)


def print_jobs(jobs: Iterable["Job"]) -> int:
    header = ("ID", "STATE", "REASON", "EXIT", "USER", "BOT", "SUBMITTED", "TIME", "GROUP", "NAME")

    def rows() -> Iterator[Sequence[object]]:
        for job in jobs:
            times = local_time(job.submitted_at), _duration(job.started_at, job.ended_at)
            name = _label_or_command(job)
            yield job.id, job.state, job.reason, job.exit_code, job.user, job.bot, *times, job.group, name

    return print_table(header, rows(), may_cut=True, spare=("USER", "GROUP", "SUBMITTED", "EXIT"))


def _output(output: "Output") -> tuple[str, str, object]:
    kind = "executable" if output.executable else output.kind
    return output.path, kind, output.digest or f"-> {output.target}"


def print_outputs(outputs: Iterable["Output"], indent: str = "") -> None:
    print_table(("OUTPUT", "KIND", "DIGEST"), map(_output, outputs), indent=indent)


def _usage(attempt: "Attempt") -> tuple[str, str]:
    seconds, peak, expected = attempt.cpu_seconds, attempt.peak_memory_bytes, attempt.expected_memory_bytes
    memory = ["" if peak is None else format_size(peak), f"({format_size(expected)} expected)" if expected else ""]
    return "" if seconds is None else format_duration(seconds), " ".join(memory).strip()


def print_job(job: "Job") -> None:
    fields = {
        "State": f"{job.state} ({job.reason})" if job.reason else job.state,
        "Message": job.message,
        "Exit code": job.exit_code,
        "Command": shlex.join(job.command),
        "Sweep": [f"{key}={value}" for key, value in job.sweep.items()],
        "Environment": [f"{name}={masked(name, value)}" for name, value in job.env.items()],
        "Timeout": job.timeout and format_duration(job.timeout),
        "Needs": [f"{key}={value}" for key, values in job.needs.items() for value in values],
        "Image": job.image,
        "Notes": list(job.notes),
        "User": job.user,
        "Account": job.account,
        "Group": job.group,
        "Tags": list(job.tags),
        "Instance": job.instance_name,
        "Priority": job.priority or None,
        "Reservation": job.reservation,
        "Only on": _joined(job.allowed_bots),
        "Exclusive": "yes" if job.exclusive else "",
        "Pre-emptible": "yes" if job.preemptible else "",
        "Retries": f"{sum(one.retried for one in job.attempts)} of {job.retries} used" if job.retries else "",
        "Max running": job.max_running,
        "Await restart": job.await_restart and format_duration(job.await_restart),
        "After": _joined(job.after),
        "After any": _joined(job.after_any),
        "Input from": [_input_from(given) for given in job.input_from],
        "Retry of": job.retry_of,
        "Follows": job.follows,
        "Submitted": local_time(job.submitted_at),
        "Start by": local_time(job.deadline_at),
        "Started": local_time(job.started_at),
        "Ended": local_time(job.ended_at),
        "Time": _duration(job.started_at, job.ended_at),
        "Phases": _joined(f"{phase} {format_duration(seconds)}" for phase, seconds in job.phases.items() if seconds),
        "Cached": "yes" if job.cached else "",
        "Action": job.action_digest,
        "Input": job.input_digest,
        "Not made": list(job.missing_outputs),
        "Stdout": job.stdout_digest,
        "Stderr": job.stderr_digest,
    }
    print_record(f"Job {job.id}" + (f": {job.name}" if job.name else ""), fields)
    if job.attempts:
        say("")
        rows = []
        for number, attempt in enumerate(job.attempts, start=1):
            times = local_time(attempt.started_at), _duration(attempt.started_at, attempt.ended_at)
            rows.append(
                (
                    number,
                    attempt.bot,
                    leased_devices(attempt),
                    *times,
                    *_usage(attempt),
                    attempt.cause or ("" if attempt.ended_at else "running"),
                )
            )
        print_table(("ATTEMPT", "BOT", "DEVICES", "STARTED", "TIME", "CPU", "MEMORY", "CAUSE"), rows, indent="  ")
    if job.outputs:
        say("")
        print_outputs(job.outputs, indent="  ")


def _reservation(held: "Bot | Device") -> str:
    return f"{held.reservation} until {local_time(held.reserved_until)}" if held.reservation else ""


def _clash(bot: "Bot") -> str:
    return f"another bot with this id was refused at {local_time(bot.clashed_at)}" if bot.clashed_at else ""


def bot_status(bot: "Bot") -> str:
    """Returns text such as 'idle', 'quarantined: bad disk' or 'busy, reserved for ci until …'."""
    text = f"{bot.state}: {bot.reason}" if bot.reason else str(bot.state)
    return f"{text}, reserved for {_reservation(bot)}" if bot.reservation else text


def print_bots(bots: Sequence["Bot"]) -> None:
    """The bots' versions get a column only if they differ."""
    has_versions = len({bot.version for bot in bots}) > 1
    rows = []
    for bot in bots:
        shown = {
            key: values for key, values in bot.properties.items() if key != "id" and not key.startswith("resources:")
        }
        properties = sorted(_pairs(shown), key=lambda pair: pair.partition("=")[0] in _LONG_PROPERTIES)
        remarks = [bot.reason, _clash(bot), bot.reservation and f"reserved for {_reservation(bot)}"]
        remarks += [f"{one.handle} reserved for {one.reservation}" for one in bot.devices if one.reservation]
        slots = f"{len(bot.job_ids)}/{bot.slots}"
        version, note = [bot.version] * has_versions, "; ".join(filter(None, remarks))
        rows.append((bot.id, bot.state, slots, len(bot.devices), *version, note, " ".join(properties)))
    header = ("ID", "STATE", "JOBS", "DEVICES", *["VERSION"] * has_versions, "NOTE", "PROPERTIES")
    print_table(header, rows, may_cut=True, spare=("PROPERTIES", "DEVICES"))


def print_presets(presets: Mapping[str, Mapping[str, Sequence[str]]]) -> None:
    print_table(("PRESET", "NEEDS"), ((name, " ".join(_pairs(needs))) for name, needs in presets.items()))


def _device_note(device: "Device") -> str:
    last_seen = f"last seen {local_time(device.last_seen_at)}" if device.last_seen_at else ""
    return "; ".join(
        filter(None, [last_seen, device.reason, device.reservation and f"reserved for {_reservation(device)}"])
    )


def print_devices(devices: Iterable["Device"], indent: str = "") -> None:
    rows = (
        (
            device.bot,
            device.handle,
            device.state,
            device.job_id,
            _device_note(device),
            " ".join(_pairs(device.properties)),
        )
        for device in devices
    )
    print_table(("BOT", "DEVICE", "STATE", "JOB", "NOTE", "PROPERTIES"), rows, indent=indent, may_cut=not indent)


def _resource(key: str, resource: "Resource") -> str:
    amount = format_size if key.endswith(("memory", "disk")) else "{:,.15g}".format
    return f"{key}: {amount(resource.used)} of {amount(resource.total)} in use"


def print_bot(bot: "Bot") -> None:
    fields = {
        "State": bot.state,
        "Reason": bot.reason,
        "Clash": _clash(bot),
        "Reserved for": _reservation(bot),
        "Slots": f"{len(bot.job_ids)} of {bot.slots} in use",
        "Jobs": _joined(bot.job_ids),
        "Resources": [_resource(key, resource) for key, resource in bot.resources.items()],
        "Properties": _pairs(bot.properties),
        "Instance": bot.instance_name,
        "Last seen": local_time(bot.last_seen_at),
        "Pulls images": list(bot.pull_images),
        "Version": bot.version,
    }
    print_record(f"Bot {bot.id}", fields)
    if devices := bot.devices + bot.missing_devices:
        say("")
        print_devices(devices, indent="  ")


def print_history(bot_id: str, history: "History") -> None:
    """Prints jobs and events in order of time. A job has a row for each attempt on this bot, wherever it ended."""
    entries = [(event.at, event.kind, "", event.detail) for event in history.events]
    for job in history.jobs:
        name = _label_or_command(job)
        for attempt in job.attempts:
            if attempt.bot == bot_id:
                is_final = attempt is job.attempts[-1] and (job.has_ended or not attempt.ended_at)
                text = outcome(job) if is_final else attempt.cause
                text += f" ({leased_devices(attempt)})" if attempt.devices else ""
                took = _duration(attempt.started_at, attempt.ended_at)
                entries.append((attempt.started_at, f"job {job.id}", took, f"{name}: {text}" if name else text))
    entries.sort(key=lambda entry: entry[0].timestamp() if entry[0] else 0)
    print_table(("WHEN", "WHAT", "TIME", "DETAIL"), ((local_time(at), *rest) for at, *rest in entries))


def count_by_state(jobs: Sequence["Job"]) -> str:
    """Returns text such as '5 jobs: 3 completed, 2 failed'."""
    states = [job.state.lower() for job in jobs]
    order = dict.fromkeys(["completed", "failed", "cancelled", *states])  # A newer server may have other states.
    parts = [f"{states.count(state):,} {state}" for state in order if state in states]
    return f"{count(len(jobs), 'job')}: {', '.join(parts)}"


def print_on_demand(entries: Sequence["OnDemandEntry"]) -> None:
    header = ("ENTRY", "WANTED", "MIN", "MAX", "STARTING", "RUNNING", "DRAINING", "STOPPING", "NOTE")
    rows = (
        (
            entry.name,
            *map(
                str, (entry.wanted, entry.min, entry.max, entry.starting, entry.running, entry.draining, entry.stopping)
            ),
            entry.progress if entry.has_commands else "started by an outside scaler",
        )
        for entry in entries
    )
    print_table(header, rows)

"""Adds jobs to the table `usage_sums` as they end, in the transaction that stores the ending.

A row holds the sums of one name, such as one user, in one instance and one hour or day.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add

from ....common.limits import NAME_CHARS_MAX
from ....protos import jobs_pb2, records_pb2
from ..connections import Session, insert, listed
from ..job_index import label, pool_needs

# The table stores each of these as its position here, so add only at the end.
GROUPINGS = ("user", "account", "pool", "mnemonic", "bot", "device")
HOUR, DAY = 3600, 86400
KEY = "kind, span, start, instance, name"
FIGURES = ("jobs", "failed", "cached", "slot_seconds", "cpu_seconds", "wait_seconds")
JOBS_PER_STEP = 2000

_BOT, _DEVICE = GROUPINGS.index("bot"), GROUPINGS.index("device")
_ADDING = f"ON CONFLICT ({KEY}) DO UPDATE SET " + ", ".join(f"{f} = usage_sums.{f} + excluded.{f}" for f in FIGURES)

_Origin = records_pb2.JobOrigin
_Progress = records_pb2.JobProgress
_Figures = tuple[float, ...]  # In the order of `FIGURES`.


class _Sums:
    """Jobs are first gathered by all of their names together, which most jobs of a build have in common."""

    def __init__(self) -> None:
        self._jobs = defaultdict[tuple[int, str, tuple[str, ...]], list[_Figures]](list)
        self._attempts = defaultdict[tuple[int, str, int, str], list[_Figures]](list)

    def add_job(self, origin: _Origin, progress: _Progress, ready_at: float) -> None:
        ended_at, instance, attempts = progress.ended_at, origin.instance_name, progress.attempts
        hour, has_failed = _hour(ended_at), progress.state == jobs_pb2.FAILED
        slot = cpu = wait = 0.0
        seen = set[tuple[int, str]]()
        for number, attempt in enumerate(attempts, 1 - len(attempts)):  # The last one has the number 0.
            started_at = attempt.started_at
            waited, ready_at = max(started_at - ready_at, 0.0), attempt.ended_at or ended_at
            ran, used = max(ready_at - started_at, 0.0), attempt.cpu_seconds
            slot, cpu, wait = slot + ran, cpu + used, wait + waited
            for place in _places(attempt):
                figures = place not in seen, has_failed and not number, 0, ran, used, waited
                self._attempts[hour, instance, *place].append(figures)
                seen.add(place)
        wait += max(ended_at - ready_at, 0.0)
        self._jobs[hour, instance, _names(origin)].append((1, has_failed, progress.cached, slot, cpu, wait))

    def add_late_cpu(self, origin: _Origin, counted: _Progress, progress: _Progress) -> None:
        """A bot reports what a cancelled command used only after its job has ended. Nothing else comes late."""
        hour, instance = _hour(counted.ended_at), origin.instance_name
        for before, attempt in zip(counted.attempts, progress.attempts, strict=False):
            if more := attempt.cpu_seconds - before.cpu_seconds:
                self._jobs[hour, instance, _names(origin)].append(figures := (0, 0, 0, 0.0, more, 0.0))
                for place in _places(attempt):
                    self._attempts[hour, instance, *place].append(figures)

    def store(self, session: Session) -> None:
        rows: dict[tuple[int, int, int, int, bytes], _Figures] = {}

        def gather(hour: int, instance: str, names: Iterable[tuple[int, str]], parts: list[_Figures]) -> None:
            figures, instance_label = tuple(map(sum, zip(*parts, strict=True))), label("instance", instance)
            for kind, name in names:
                for span in (HOUR, DAY):
                    key = kind, span, hour - hour % span, instance_label, name.encode()
                    rows[key] = tuple(map(add, rows[key], figures)) if key in rows else figures

        for (hour, instance, names), parts in self._jobs.items():
            gather(hour, instance, enumerate(names), parts)
        for (hour, instance, kind, name), parts in self._attempts.items():
            gather(hour, instance, [(kind, name)], parts)
        insert(session, "usage_sums", [key + rows[key] for key in sorted(rows)], _ADDING)


def _hour(at: float) -> int:
    return int(at) // HOUR * HOUR


def _names(origin: _Origin) -> tuple[str, ...]:
    """In the order of `GROUPINGS`."""
    spec, pools = origin.spec, pool_needs(origin)
    pool = "&".join(pools).removeprefix("=")[:NAME_CHARS_MAX] if pools else ""
    mnemonic = origin.mnemonic or next((tag[9:] for tag in spec.tags if tag.startswith("mnemonic=")), "")
    return origin.user[:NAME_CHARS_MAX], spec.account, pool, mnemonic[:NAME_CHARS_MAX]


def _places(attempt: jobs_pb2.Attempt) -> list[tuple[int, str]]:
    bot, devices = attempt.bot, attempt.devices
    return [(_BOT, bot), *((_DEVICE, f"{bot}/{handle}") for handle in devices.values())] if devices else [(_BOT, bot)]


def _add_jobs(session: Session, sums: _Sums, jobs: Sequence[tuple[_Origin, _Progress]], ends: dict[int, float]) -> None:
    """A job begins to wait once its dependencies have ended. `ends` has the endings that are not stored yet."""
    dependencies = [
        (*spec.after, *spec.after_any, spec.follows) if origin.submitted else ()
        for origin, spec in ((origin, origin.spec) for origin, _ in jobs)
    ]
    if unknown := set().union(*dependencies) - ends.keys() - {0}:
        ends = dict(session.execute(f"SELECT id, ended_at FROM jobs WHERE id IN {listed(unknown)}")) | ends
    for (origin, progress), others in zip(jobs, dependencies, strict=True):
        ready_at = origin.submitted_at
        for other in others:
            if other in ends:  # Otherwise it has been pruned. If it is unfinished, this job never got to wait.
                ready_at = max(ready_at, ends[other] or progress.ended_at)
        sums.add_job(origin, progress, ready_at)


def count_endings(session: Session, ended: Mapping[int, tuple[_Origin | None, _Progress]]) -> None:
    """Call this before the jobs' rows are written. A job comes without its origin if its row has that."""
    if not ended:
        return
    query = f"SELECT id, origin, CASE WHEN ended_at > 0 THEN progress END FROM jobs WHERE id IN {listed(ended)}"
    sums, jobs = _Sums(), dict(ended)
    for job_id, stored_origin, counted in session.execute(query):
        _, progress = jobs.pop(job_id)
        if counted is None:
            jobs[job_id] = _Origin.FromString(stored_origin), progress
        else:
            sums.add_late_cpu(_Origin.FromString(stored_origin), _Progress.FromString(counted), progress)
    ends = {job_id: progress.ended_at for job_id, (_, progress) in ended.items()}
    _add_jobs(session, sums, [(origin, progress) for origin, progress in jobs.values() if origin is not None], ends)
    sums.store(session)


def count_stored_jobs(session: Session) -> None:
    """Fills the new table with the ended jobs of the first format."""
    query = f"SELECT id, origin, progress FROM jobs WHERE id > ? AND ended_at > 0 ORDER BY id LIMIT {JOBS_PER_STEP}"
    last_id = 0
    while rows := session.execute(query, [last_id]):
        jobs = [(_Origin.FromString(origin), _Progress.FromString(progress)) for _, origin, progress in rows]
        _add_jobs(session, sums := _Sums(), jobs, {})
        sums.store(session)
        last_id = rows[-1][0]

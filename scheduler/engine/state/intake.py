"""Turns arrivals into jobs. Those of a large request are also encoded, before anything else can see them."""

from collections import Counter
from typing import NamedTuple

from ....common.needs.language import Needs
from ....protos import records_pb2
from ....storage.server import Pin
from ...core.attempts.outcomes import ending_of
from ...core.model import Caller, Job, Outcome, Reason, State
from ...database.journal import Commit
from .changes import JOBS_ENCODED_AT_ONCE, Changes
from .encoding import new_job


class Arrival(NamedTuple):
    """A job that has no id and no time yet. It either has a pin on its inputs, or already has its outcome."""

    origin: records_pb2.JobOrigin
    needs: Needs
    pin: Pin | None = None
    outcome: Outcome | None = None
    callers: tuple[Caller, ...] = ()


def job_of(arrival: Arrival, job_id: int, first_id: int, now: float) -> Job:
    origin = arrival.origin
    origin.submitted_at = now
    if origin.submitted:
        # Within a request, -1 names its first job, -2 its second, and so on.
        spec, origin.batch_id = origin.spec, first_id
        for others in (spec.after, spec.after_any, *(given.jobs for given in spec.input_from)):
            others[:] = dict.fromkeys(other if other > 0 else first_id - other - 1 for other in others)
        if spec.follows:
            spec.follows = first_id - spec.follows - 1
    job = new_job(job_id, origin, arrival.needs)
    job.outcome, job.callers = arrival.outcome, arrival.callers
    return job


class Intake:
    """The jobs of one request, and the journal entries that store them. A cache hit is stored as ended."""

    def __init__(self, first_id: int, now: float) -> None:
        self.unfinished: list[Job] = []
        self.pins: dict[int, Pin] = {}
        self.commit = Commit()
        self.hits: dict[int, State] = {}
        self.endings: Counter[tuple[State, Reason]] = Counter()
        self.failures = 0  # The hits that count towards `stop_after_failures`.
        self._first_id, self._now = first_id, now
        self._changes = Changes()

    def add(self, arrival: Arrival) -> None:
        job = job_of(arrival, self._first_id + len(self.unfinished) + len(self.hits), self._first_id, self._now)
        if job.outcome:
            state, job.end_reason = ending = ending_of(job.outcome)
            job.move(state)
            job.ended_at, self.hits[job.id] = self._now, state
            self.endings[ending] += 1
            self.failures += state == State.FAILED and job.stop_after_failures > 0
        else:
            self.unfinished.append(job)
        if arrival.pin is not None:
            self.pins[job.id] = arrival.pin
        self._changes.add_whole(job)
        if len(self._changes.jobs) >= JOBS_ENCODED_AT_ONCE:
            self.encode()

    def encode(self) -> None:
        """Call this after the last `add`."""
        if self._changes:
            self._changes.encode_into(self.commit)
            self._changes = Changes()

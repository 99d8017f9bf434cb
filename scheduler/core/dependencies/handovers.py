"""Decides for how long a job's outputs have to be kept, because other jobs take them as inputs.

A *source* makes the outputs, and a *taker* waits for them. None of this is stored: it follows from the takers.
"""

from ..agenda import Agenda
from ..effects import OutputsUnwanted, OutputsWanted
from ..model import Job, State


class Handovers:
    def __init__(self, agenda: Agenda) -> None:
        self.takers: dict[int, dict[int, Job]] = {}  # By the id of the source.
        self.holdups: dict[int, str] = {}  # Why the engine cannot go on with a source or a taker, by its id.
        self._agenda = agenda

    def join(self, taker: Job, source_id: int, *, has_ended: bool) -> None:
        if has_ended and source_id not in self.takers:
            self._agenda.emit(OutputsWanted(source_id))
        self.takers.setdefault(source_id, {})[taker.id] = taker

    def leave(self, taker: Job) -> None:
        """The job has got its inputs, or has ended without them."""
        for source_id in taker.input_from:
            takers = self.takers.get(source_id, {})
            if takers.pop(taker.id, None) and not takers:
                del self.takers[source_id]
                self._agenda.emit(OutputsUnwanted(source_id))

    def note_end(self, job: Job) -> None:
        self.leave(job)
        if job.id in self.takers and job.state == State.COMPLETED:
            self._agenda.emit(OutputsWanted(job.id))

    def describe_wait(self, taker: Job) -> str:
        """For a taker whose sources have all succeeded."""
        first, more = taker.input_from[0], len(taker.input_from) - 1
        text = f"the server is laying the outputs of job {first}{f' and {more:,} more' if more else ''} into its inputs"
        holdup = next(filter(None, map(self.holdups.get, (taker.id, *taker.input_from))), "")
        return f"{text}, which has to wait: {holdup}" if holdup else text

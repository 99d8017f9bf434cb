"""Counts the failures among jobs that were submitted together, and cancels the rest once there are too many."""

from collections.abc import Callable

from ....common.text import count
from ..agenda import Agenda
from ..backlog import Backlog, Work
from ..effects import BatchChanged
from ..model import Batch, Job, State


class Batches:
    def __init__(self, agenda: Agenda, backlog: Backlog, cancel: Callable[[Job, str, float], None]) -> None:
        self.by_id: dict[int, Batch] = {}
        self._agenda = agenda
        self._backlog = backlog
        self._cancel = cancel

    def join(self, job: Job) -> None:
        if job.batch_id not in self.by_id:
            self.by_id[job.batch_id] = Batch(job.batch_id)
        self.by_id[job.batch_id].members[job.id] = job

    def leave(self, job: Job, now: float) -> None:
        batch = self.by_id[job.batch_id]
        del batch.members[job.id]
        if job.state == State.FAILED:
            batch.failures += 1
            self._agenda.emit(BatchChanged(batch.id, batch))
            if batch.failures == job.stop_after_failures:
                self._backlog.add(self._stop_all(batch), is_urgent=True)
        if not batch.members:
            del self.by_id[batch.id]
            self._agenda.emit(BatchChanged(batch.id, None))

    def _stop_all(self, batch: Batch) -> Work:
        for job in list(batch.members.values()):
            now = yield
            self.stop_if_failing(job, now)

    def stop_if_failing(self, job: Job, now: float) -> bool:
        """Cancels a waiting job whose batch has had too many failures."""
        if not job.stop_after_failures or job.state != State.PENDING:
            return False
        failures = self.by_id[job.batch_id].failures
        if is_failing := failures >= job.stop_after_failures:
            self._cancel(job, f"stopped after {count(failures, 'failure')} in its group", now)
        return is_failing

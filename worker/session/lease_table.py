"""The leases that a bot holds: what each update says of them, and what each reply changes. For the session's thread."""

import logging
import time

from ...common.errors import Code, MatchyardError
from ...common.limits import MESSAGE_BYTES_MAX
from ...protos import bots_pb2, dialect, reports_pb2
from .held_lease import Task, status

log = logging.getLogger(__name__)

_LIVE = (bots_pb2.PENDING, bots_pb2.ACTIVE)


class Leases:
    def __init__(self) -> None:
        self.tasks: dict[str, Task] = {}
        # Another project's server, which keeps no description of its bots and takes each update as the whole state.
        self.is_other_server = False
        # Still stopping, though that server has dropped them. It closes the session of a bot that reports on one.
        self._dropped: list[Task] = []
        self._report_bytes_max = MESSAGE_BYTES_MAX * 3 // 4

    def count_unfinished(self) -> int:
        return sum(task.report is None for task in (*self.tasks.values(), *self._dropped))

    def has_reports(self) -> bool:
        return any(task.report is not None for task in self.tasks.values())

    def list_in(self, session: bots_pb2.BotSession) -> bool:
        """Returns whether any has ended. A result that does not fit this message goes in the next."""
        has_ended, size = False, 0
        for task in self.tasks.values():
            report = task.report
            size += report.ByteSize() if report else 0
            if report is None or (has_ended and size > self._report_bytes_max):
                _add_active(session, task)
            else:
                self._add_ended(session, task, report)
                has_ended = True
        return has_ended

    def _add_ended(self, session: bots_pb2.BotSession, task: Task, report: bots_pb2.Lease) -> None:
        lease = session.leases.add()
        lease.CopyFrom(report)
        if task.is_withdrawn:
            lease.state = bots_pb2.CANCELLED
            lease.ClearField("status")
        elif self.is_other_server and lease.status.code == Code.ABORTED:
            # BuildGrid would end the job, where we mean that it should run elsewhere.
            lease.status.code = Code.UNAVAILABLE
        if task.stop_status is not None and task.job_id:
            # A server that has restarted since it cancelled the lease knows only the job.
            lease.requirements.configs.add(key=dialect.JOB_ID, value=task.job_id)

    def send_less(self, refused: bots_pb2.BotSession, error: MatchyardError) -> None:
        """A server or proxy with a lower message limit than ours would refuse the same update for ever."""
        ended = [lease for lease in refused.leases if lease.state != bots_pb2.ACTIVE]
        if len(ended) > 1:
            self._report_bytes_max = sum(lease.ByteSize() for lease in ended) // 2
        elif ended:
            # A code that is not retried, since another run would give as large a result.
            self.tasks[ended[0].id].finish(status(Code.FAILED_PRECONDITION, f"the result was refused: {error}"), None)

    def take(self, reply: bots_pb2.BotSession, sent: bots_pb2.BotSession, session_name: str, parent: str) -> list[Task]:
        """Returns the new tasks, which are still to be started."""
        self.is_other_server = reply.HasField("worker")
        ended = {lease.id for lease in sent.leases if lease.state != bots_pb2.ACTIVE}
        for lease_id in ended:
            del self.tasks[lease_id]
        states = {lease.id: lease.state for lease in reply.leases}
        new = [
            Task(lease, session_name, parent)
            for lease in reply.leases
            if lease.id not in self.tasks
            # BuildGrid gives a retried job the lease id that has just ended.
            and (lease.state in _LIVE or (lease.state == bots_pb2.CANCELLED and lease.id not in ended))
        ]
        self.tasks |= {task.id: task for task in new}
        self._dropped = [task for task in self._dropped if task.report is None]
        for task in list(self.tasks.values()):
            if states.get(task.id) not in _LIVE and not task.is_withdrawn:
                log.info("the server has withdrawn a lease", extra=task.log_fields)
                task.is_withdrawn = True
                task.stop("the lease was withdrawn")
            if task.id not in states and self.is_other_server:
                self._dropped.append(self.tasks.pop(task.id))
        return new

    def abandon(self) -> None:
        """Stops them all, with nobody left to tell. They count as unfinished until their processes are gone."""
        for task in self.tasks.values():
            task.is_withdrawn = True
            task.stop("the session has ended")
        self._dropped += self.tasks.values()
        self.tasks.clear()


def _add_active(session: bots_pb2.BotSession, task: Task) -> None:
    lease = session.leases.add(id=task.id, state=bots_pb2.ACTIVE)
    if running := task.running:
        started_at, grace = running
        lease.inline_assignment.Pack(reports_pb2.Running(seconds=time.monotonic() - started_at, grace_seconds=grace))

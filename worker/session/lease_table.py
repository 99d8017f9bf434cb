"""The table of the leases that a bot holds.

It writes them into each update, and applies each reply to them. Only the session's thread uses it.
"""

import logging
import time
from collections.abc import Callable

from ...common.errors import Code, MatchyardError
from ...common.limits import MESSAGE_BYTES_MAX
from ...protos import bots_pb2, dialect, reports_pb2
from .held_lease import HeldLease, status

log = logging.getLogger(__name__)

_LIVE = (bots_pb2.PENDING, bots_pb2.ACTIVE)


class LeaseTable:
    def __init__(self) -> None:
        self.held: dict[str, HeldLease] = {}
        # This is true for another project's server, which takes each update as the bot's whole state.
        self.is_other_server = False
        # These leases are still stopping, but the server has dropped them. Another project's server closes the session
        # of a bot that reports on such a lease.
        self._dropped: list[HeldLease] = []
        self._report_bytes_max = MESSAGE_BYTES_MAX * 3 // 4
        self._chores: list[Callable[[], None]] = []

    def count_unfinished(self) -> int:
        return sum(held.report is None for held in (*self.held.values(), *self._dropped))

    def has_news(self) -> bool:
        return any(held.report is not None or held.holdup != held.told_holdup for held in self.held.values())

    def take_chores(self) -> list[Callable[[], None]]:
        """Returns what replies have left to do about kept results. The caller runs each on a slot's thread."""
        chores, self._chores = self._chores, []
        return chores

    def list_in(self, session: bots_pb2.BotSession) -> bool:
        """Adds every lease to an update, and returns whether any has ended.

        A result that does not fit into this message goes into the next.
        """
        has_ended, size = False, 0
        for held in self.held.values():
            report = held.report
            size += report.ByteSize() if report else 0
            if report is None or (has_ended and size > self._report_bytes_max):
                _add_active(session, held)
            else:
                self._add_ended(session, held, report)
                has_ended = True
        return has_ended

    def _add_ended(self, session: bots_pb2.BotSession, held: HeldLease, report: bots_pb2.Lease) -> None:
        lease = session.leases.add()
        lease.CopyFrom(report)
        if held.is_withdrawn:
            lease.state = bots_pb2.CANCELLED
            lease.ClearField("status")
        elif self.is_other_server and lease.status.code == Code.ABORTED:
            # On ABORTED, BuildGrid would end the job instead of running it elsewhere.
            lease.status.code = Code.UNAVAILABLE
        if held.stop_status is not None and held.job_id:
            # A server that has restarted since it cancelled the lease knows only the job.
            lease.requirements.configs.add(key=dialect.JOB_ID, value=held.job_id)

    def send_less(self, refused: bots_pb2.BotSession, error: MatchyardError) -> None:
        """Makes the next update smaller, after a server or proxy has refused this one for its size."""
        ended = [lease for lease in refused.leases if lease.state != bots_pb2.ACTIVE]
        if len(ended) > 1:
            self._report_bytes_max = sum(lease.ByteSize() for lease in ended) // 2
        elif ended:
            # The server does not retry this code. Another run would give a result that is just as large.
            self.held[ended[0].id].finish(status(Code.FAILED_PRECONDITION, f"the result was refused: {error}"), None)

    def take(
        self, reply: bots_pb2.BotSession, sent: bots_pb2.BotSession, session_name: str, parent: str
    ) -> list[HeldLease]:
        """Applies the reply to the update `sent`. Returns the new leases, which the caller has to start."""
        self.is_other_server = reply.HasField("worker")
        ended = {lease.id for lease in sent.leases if lease.state != bots_pb2.ACTIVE}
        states = {lease.id: lease.state for lease in reply.leases}
        for lease_id in ended:
            held = self.held[lease_id]
            if states.get(lease_id) == bots_pb2.ACTIVE and held.kept and not self.is_other_server:
                log.info("the server has lost outputs, so they are sent again", extra=held.log_fields)
                held.take_back_report()
                self._chores.append(held.kept.send_again)
            else:
                self._forget(self.held.pop(lease_id))
        new = [
            HeldLease(lease, session_name, parent)
            for lease in reply.leases
            if lease.id not in self.held
            # BuildGrid gives a retried job the lease id that has just ended.
            and (lease.state in _LIVE or (lease.state == bots_pb2.CANCELLED and lease.id not in ended))
        ]
        self.held |= {held.id: held for held in new}
        for held in [held for held in self._dropped if held.report is not None]:
            self._dropped.remove(held)
            self._forget(held)
        for held in list(self.held.values()):
            if states.get(held.id) not in _LIVE and not held.is_withdrawn:
                log.info("the server has withdrawn a lease", extra=held.log_fields)
                held.is_withdrawn = True
                held.stop("the lease was withdrawn")
            if held.id not in states and self.is_other_server:
                self._dropped.append(self.held.pop(held.id))
        return new

    def _forget(self, held: HeldLease) -> None:
        if held.kept and held.kept.has_files:
            self._chores.append(held.kept.release)
        held.kept = None

    def abandon(self, grace_max: float) -> None:
        """Stops every lease after the session has ended. Each counts as unfinished until its processes have gone."""
        self._dropped += self.held.values()
        self.held.clear()
        for held in self._dropped:
            held.abandon(grace_max)


def _add_active(session: bots_pb2.BotSession, held: HeldLease) -> None:
    lease = session.leases.add(id=held.id, state=bots_pb2.ACTIVE)
    if running := held.running:
        started_at, grace = running
        lease.inline_assignment.Pack(reports_pb2.Running(seconds=time.monotonic() - started_at, grace_seconds=grace))
    held.told_holdup = held.holdup
    if held.told_holdup:
        lease.inline_assignment.Pack(reports_pb2.Running(holdup=held.told_holdup))

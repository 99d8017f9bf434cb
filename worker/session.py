"""The conversation with the server: one thread that registers, reports and takes leases."""

import importlib.metadata
import logging
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..client.connection import Connection
from ..client.threads import Wakeup
from ..common.errors import Code, Exhausted, MatchyardError, SetupError
from ..common.limits import MESSAGE_BYTES_MAX
from ..common.text import clip, count
from ..protos import bots_pb2
from .settings import Settings
from .task import Task, status

log = logging.getLogger(__name__)

CALL_TIMEOUT_SECONDS = 30.0
BACKOFF_SECONDS_MIN, BACKOFF_SECONDS_MAX = 0.05, 2.0
# A full bot has no use for an open update but to hear of a cancellation, and a quick action saves it the call.
FULL_BOT_DELAY_SECONDS = 0.1
# How long a bot that has stopped its work goes on trying to tell the server so.
FAREWELL_SECONDS = 2.0
_REPORT_BYTES_MAX = MESSAGE_BYTES_MAX * 3 // 4
_SESSION_UNKNOWN = (Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.DATA_LOSS)
_BOTS = bots_pb2.DESCRIPTOR.services_by_name["Bots"]


class Description(NamedTuple):
    worker: bots_pb2.Worker
    # Empty for a healthy bot.
    complaint: str


class Session:
    """`run` owns the state. Other threads, and signal handlers, call only `wake`, `describe_again` and `leave`."""

    def __init__(self, settings: Settings, connection: Connection) -> None:
        self._settings = settings
        self._connection = connection
        self._wakeup = Wakeup()
        self._name = ""
        self._tasks: dict[str, Task] = {}
        self._description = Description(bots_pb2.Worker(), "")
        self._is_stale = True
        self._told_worker: bots_pb2.Worker | None = None
        self._told_status = bots_pb2.BOT_STATUS_UNSPECIFIED
        self._period = settings.update_period
        self._leave_by: float | None = None
        self._is_leaving = False
        self._idle_since: float | None = None
        self._backoff = 0.0

    def wake(self, *_: object) -> None:
        self._wakeup.set()

    def describe_again(self) -> None:
        self._is_stale = True
        self.wake()

    def leave(self, *, at_once: bool = False) -> None:
        """Lets running commands finish, for a time. Asked a second time, it does not."""
        patient = not at_once and self._leave_by is None
        self._leave_by = time.monotonic() + (self._settings.stop_timeout if patient else 0)
        self.wake()

    def run(self, describe: Callable[[], Description], start: Callable[[Task], None]) -> None:
        """Returns when the bot has left. No task is running once it has returned or raised."""
        self._describe, self._start = describe, start
        try:
            while not self._has_left():
                try:
                    self._update() if self._name else self._register()
                except MatchyardError as error:
                    self._recover(error)
        finally:
            self._abandon_tasks()

    def _status(self) -> "bots_pb2.BotStatus.ValueType":
        if self._is_leaving:
            return bots_pb2.BOT_TERMINATING
        return bots_pb2.UNHEALTHY if self._description.complaint else bots_pb2.OK

    def _tend(self) -> None:
        """Acts on what other threads have changed."""
        if self._is_stale:
            self._is_stale = False
            self._description = self._describe()
        now = time.monotonic()
        if self._leave_by is not None and not self._is_leaving:
            self._is_leaving = True
            running = sum(task.report is None for task in self._tasks.values())
            log.info("stopping%s", f" after {count(running, 'lease')}" if running and self._leave_by > now else "")
        if self._status() != bots_pb2.OK:
            is_late = self._leave_by is not None and now >= self._leave_by
            reason = "the bot is stopping" if self._is_leaving else f"the bot's {self._description.complaint}"
            for task in self._tasks.values():
                task.stop(reason, only_if_unstarted=not is_late)

    def _has_left(self) -> bool:
        self._tend()
        if self._leave_by is None or not self._is_leaving:
            return False
        if not self._name or (not self._tasks and self._told_status == bots_pb2.BOT_TERMINATING):
            return True
        if any(task.report is None for task in self._tasks.values()):
            return False
        # Results are worth waiting for the server as long as their commands were.
        self._idle_since = self._idle_since or time.monotonic()
        return time.monotonic() > max(self._idle_since + FAREWELL_SECONDS, self._leave_by if self._tasks else 0)

    def _has_news(self) -> bool:
        return (
            self._status() != self._told_status
            or self._description.worker is not self._told_worker
            or any(task.report is not None for task in self._tasks.values())
        )

    def _wait(self, until: Callable[[], bool], seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while not (self._has_left() or until()) and (left := give_up_at - time.monotonic()) > 0:
            self._wakeup.wait(min(left, 0.1) if self._is_leaving else left)

    def _call(self, method: str, request: Any, superseded: Callable[[], bool]) -> bots_pb2.BotSession | None:
        """None if we stopped waiting. The server repeats in its next reply all that this one would have said."""
        connection = self._connection
        with connection.translating():
            call = connection.method(_BOTS, method).future(
                request, metadata=connection.metadata, timeout=CALL_TIMEOUT_SECONDS
            )
            call.add_done_callback(self.wake)
            self._wait(lambda: call.done() or superseded(), 2 * CALL_TIMEOUT_SECONDS)
            if not call.done():
                return None
            reply: bots_pb2.BotSession = call.result()
        if self._backoff and self._name:
            log.info("the server is back")
        self._backoff = 0.0
        return reply

    def _register(self) -> None:
        settings, worker, told = self._settings, self._description.worker, self._status()
        version = "matchyard " + importlib.metadata.version("matchyard")
        session = bots_pb2.BotSession(bot_id=settings.id, status=told, worker=worker, version=version)
        request = bots_pb2.CreateBotSessionRequest(parent=settings.parent, bot_session=session)
        if (reply := self._call("CreateBotSession", request, lambda: False)) is not None:
            self._name, self._told_worker, self._told_status = reply.name, worker, told
            log.info("registered with %s", clip(settings.remote.address), extra={"bot": settings.id})
            self._take(reply, session)

    def _update(self) -> None:
        request = bots_pb2.UpdateBotSessionRequest(name=self._name)
        session = request.bot_session
        session.name, session.bot_id = self._name, self._settings.id
        has_results = self._list_leases(session)
        # After the leases: a device that one of them broke has to be reported no later than its end.
        self._tend()
        worker, session.status = self._description.worker, self._status()
        request.update_mask.paths.extend(["status", "leases"])
        if worker is not self._told_worker:
            session.worker.CopyFrom(worker)
            request.update_mask.paths.append("worker")
        has_news = has_results or worker is not self._told_worker or session.status != self._told_status
        if session.HasField("worker"):
            # If the reply is lost, we cannot know which description the server has.
            self._told_worker = None
        sent_at = time.monotonic()
        # Only an update that says nothing may be overtaken by the next.
        try:
            reply = self._call("UpdateBotSession", request, lambda: not has_news and self._has_news())
        except Exhausted as error:
            if "larger than max" in str(error):
                self._fail_largest_result(error)
            raise
        if reply is None:
            return
        self._told_worker, self._told_status = worker, session.status
        has_new_work = self._take(reply, session)
        if len(self._tasks) >= self._settings.slots and (has_news or has_new_work):
            self._wait(self._has_news, min(FULL_BOT_DELAY_SECONDS, self._period))
        elif not (has_news or has_new_work):
            self._wait(self._has_news, sent_at + self._period - time.monotonic())

    def _fail_largest_result(self, error: Exhausted) -> None:
        """A server with a lower message limit than ours would refuse this update for ever."""
        if sizes := {task: task.report.ByteSize() for task in self._tasks.values() if task.report}:
            too_large = status(Code.FAILED_PRECONDITION, f"the server refused the result: {error}")
            max(sizes, key=sizes.__getitem__).finish(too_large, None)

    def _list_leases(self, session: bots_pb2.BotSession) -> bool:
        """Returns whether any has ended. A result that does not fit this message goes in the next."""
        has_ended, size = False, 0
        for task in self._tasks.values():
            report = task.report
            if report is not None and task.is_withdrawn:
                report = bots_pb2.Lease(id=task.id, state=bots_pb2.CANCELLED)
            if report is None or (size := size + report.ByteSize()) > _REPORT_BYTES_MAX:
                session.leases.add(id=task.id, state=bots_pb2.ACTIVE)
            else:
                session.leases.append(report)
                has_ended = True
        return has_ended

    def _take(self, reply: bots_pb2.BotSession, sent: bots_pb2.BotSession) -> bool:
        """Returns whether there is a new lease."""
        if reply.HasField("expire_time") and (left := reply.expire_time.ToMilliseconds() / 1000 - time.time()) > 0:
            self._period = min(self._settings.update_period, max(left / 3, 0.1))
        ended = {lease.id for lease in sent.leases if lease.state != bots_pb2.ACTIVE}
        for lease_id in ended:
            del self._tasks[lease_id]
        live = {lease.id: lease for lease in reply.leases if lease.state in (bots_pb2.PENDING, bots_pb2.ACTIVE)}
        for task in self._tasks.values():
            if task.id not in live and not task.is_withdrawn:
                log.info("the server has withdrawn a lease", extra=task.log_fields)
                task.is_withdrawn = True
                task.stop("the lease was withdrawn")
        new = [
            Task(lease, self._name, self._settings.parent)
            for lease in reply.leases
            if lease.id not in self._tasks
            and lease.state != bots_pb2.COMPLETED
            # Some servers give a retried job the same lease id; it is then PENDING again.
            and (lease.id not in ended or lease.state == bots_pb2.PENDING)
        ]
        for task in new:
            self._tasks[task.id] = task
            if task.id not in live:
                task.is_withdrawn = True
                task.stop("the lease was withdrawn")
        self._tend()
        for task in new:
            self._start(task)
        return bool(new)

    def _recover(self, error: MatchyardError) -> None:
        """Raises if trying again cannot help."""
        address = clip(self._settings.remote.address)
        if error.code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
            raise SetupError(f"{address} refused this bot: {error}") from None
        if error.code == Code.UNIMPLEMENTED:
            raise SetupError(f"{address} does not serve the Bots API: check --remote") from None
        if self._name and error.code == Code.ABORTED:
            raise SetupError(f"another bot has taken the id '{self._settings.id}': give each its own --id") from None
        if not self._name and error.code == Code.INVALID_ARGUMENT:
            raise SetupError(f"{address} refused this bot: {error}") from None
        if self._name and error.code in _SESSION_UNKNOWN:
            log.warning("the session has ended, so its work is stopped: %s", error)
            self._abandon_tasks()
            self._name = ""
        elif not self._backoff:
            log.warning("%s; trying again", error)
        self._backoff = min(max(2 * self._backoff, BACKOFF_SECONDS_MIN), BACKOFF_SECONDS_MAX)
        self._wait(lambda: False, self._backoff * random.uniform(0.5, 1))

    def _abandon_tasks(self) -> None:
        for task in self._tasks.values():
            task.is_withdrawn = True
            task.stop("the session has ended")
        while any(task.report is None for task in self._tasks.values()):
            self._wakeup.wait()
        self._tasks.clear()

"""The bot's side of the Bots API. One thread registers the bot, reports on its leases and takes new ones.

The server holds an update open until it has something to say. When the bot has news meanwhile, it sends the next update
without waiting for the reply.
"""

import logging
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

from ...client.connection import Connection
from ...client.threads import Wakeup
from ...common.errors import Code, MatchyardError, MessageTooLarge, ProxyError, ProxyTooLarge, SetupError
from ...common.text import clip, count
from ...common.units import format_duration
from ...protos import bots_pb2
from ..settings import Settings
from ..system.shortages import started_threads
from .description import Description
from .held_lease import HeldLease
from .lease_table import LeaseTable

log = logging.getLogger(__name__)

CALL_TIMEOUT_SECONDS = 30.0
BACKOFF_SECONDS_MIN, BACKOFF_SECONDS_MAX = 0.05, 2.0
BUSY_BACKOFF_SECONDS_MAX = 0.5  # The server waits only a few seconds past a cut before it gives the jobs to others.
# A bot with no free slot needs an open update only to hear of a cancellation, so it waits this long before it sends
# one. An action that ends meanwhile then costs one call instead of two.
FULL_BOT_DELAY_SECONDS = 0.1
# After it has stopped its work, a leaving bot tries for this long to tell the server.
FAREWELL_SECONDS = 2.0
FAREWELL_REPEATED_AFTER_SECONDS = 0.1
# One call is awaited. The others have been overtaken, and end when the server or the connection does.
_CALLS_MAX = 4
_SESSION_UNKNOWN = (Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.DATA_LOSS)
_BOTS = bots_pb2.DESCRIPTOR.services_by_name["Bots"]


class Session:
    """The thread in `run` owns all state.

    Other threads and signal handlers may call only `wake`, `describe_again`, `leave` and `leave_when_done`.
    """

    def __init__(self, settings: Settings, connection: Connection) -> None:
        self._settings = settings
        self._connection = connection
        self._wakeup = Wakeup()
        self._name = ""
        self.has_registered = False
        self._leases = LeaseTable()
        self._held = self._leases.held
        # BuildGrid counts a session's changes in `version`, and holds an update open only if it has the latest.
        self._version = ""
        self._description = Description(bots_pb2.Worker(), "")
        self._is_stale = True
        self._told_worker: bots_pb2.Worker | None = None
        self._told_status = bots_pb2.BOT_STATUS_UNSPECIFIED
        self._period = settings.update_period
        self._leave_by: float | None = None
        self._is_leaving = False
        self._idle_since: float | None = None
        self._idle_exit_at = math.inf
        self._backoff = 0.0
        self._overtaken: list[Future[Any]] = []

    def wake(self, *_: object) -> None:
        self._wakeup.set()

    def describe_again(self) -> None:
        self._is_stale = True
        self.wake()

    def leave(self, *, at_once: bool = False) -> None:
        """Makes the bot leave. Running commands get `--stop-timeout` to finish, unless this is the second call."""
        patient = not at_once and self._leave_by in (None, math.inf)
        self._leave_by = time.monotonic() + (self._settings.stop_timeout if patient else 0)
        self.wake()

    def leave_when_done(self) -> None:
        """Makes the bot take no more work, and leave when it has reported all that it runs."""
        self._leave_by = self._leave_by or math.inf
        self.wake()

    def run(self, describe: Callable[[], Description], work_on: Callable[[HeldLease], None], slots: Executor) -> None:
        """Returns when the bot has left. Once it has returned or raised, no lease is being worked on.

        `work_on` is called on a thread of `slots` for each new lease.
        """
        self._describe, self._work_on, self._slots = describe, work_on, slots
        self._callers = started_threads(_CALLS_MAX, "session")
        try:
            while not self._has_left():
                try:
                    self._update() if self._name else self._register()
                except MatchyardError as error:
                    self._recover(error)
        finally:
            self._abandon_leases()
            self._callers.shutdown(wait=False, cancel_futures=True)

    def _status(self) -> "bots_pb2.BotStatus.ValueType":
        if self._is_leaving:
            return bots_pb2.BOT_TERMINATING
        return bots_pb2.UNHEALTHY if self._description.complaint else bots_pb2.OK

    def _apply_changes(self) -> None:
        """Acts on what other threads have changed."""
        if self._is_stale:
            self._is_stale = False
            # The server would hold an update that only repeats the description, and no result could overtake that.
            if (description := self._describe()) != self._description:
                self._description = description
        now = time.monotonic()
        if self._settings.exit_when_idle and self._leave_by is None:
            self._leave_if_idle(self._settings.exit_when_idle, now)
        if self._leave_by is not None and not self._is_leaving:
            self._is_leaving = True
            running = self._leases.count_unfinished()
            log.info("stopping%s", f" after {count(running, 'lease')}" if running and self._leave_by > now else "")
        if self._status() != bots_pb2.OK:
            is_late = self._leave_by is not None and now >= self._leave_by
            reason = "the bot is stopping" if self._is_leaving else f"the bot's {self._description.complaint}"
            for held in self._held.values():
                held.stop(reason, only_if_unstarted=not is_late)

    def _leave_if_idle(self, seconds: float, now: float) -> None:
        """A lease that is already on its way is handed back, which costs its job no attempt."""
        self._idle_exit_at = math.inf if self._held else min(self._idle_exit_at, now + seconds)
        if now >= self._idle_exit_at:
            log.info("it has had no job for %s", format_duration(seconds))
            self.leave()

    def _has_left(self) -> bool:
        self._apply_changes()
        if self._leave_by is None or not self._is_leaving:
            return False
        if not self._name or (not self._held and self._told_status == bots_pb2.BOT_TERMINATING):
            return True
        if self._leases.count_unfinished():
            return False
        # Unreported results wait for the server until `--stop-timeout` is over, as their commands could.
        self._idle_since = self._idle_since or time.monotonic()
        return time.monotonic() > max(self._idle_since + FAREWELL_SECONDS, self._leave_by if self._held else 0)

    def _has_news(self) -> bool:
        return (
            self._status() != self._told_status
            or self._description.worker is not self._told_worker
            or self._leases.has_news()
        )

    def _wait(self, until: Callable[[], bool], seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while not (self._has_left() or until()) and (left := give_up_at - time.monotonic()) > 0:
            self._wakeup.wait(min(left, 0.1 if self._is_leaving else max(self._idle_exit_at - time.monotonic(), 0.1)))

    def _call(self, method: str, request: Any, superseded: Callable[[], bool]) -> bots_pb2.BotSession | None:
        """Returns the reply, or None if the bot stopped waiting for it.

        Nothing is lost then, because the server's next reply repeats everything that this one would have said.
        """
        connection = self._connection
        with connection.translating():
            # Only grpc's own future can be cancelled. But it starts a thread, and a host may have none to spare.
            send = connection.method(_BOTS, method)
            start: Any = send.future if self._leases.is_other_server else partial(self._callers.submit, send)
            call = start(request, metadata=connection.metadata, timeout=CALL_TIMEOUT_SECONDS)
            call.add_done_callback(self.wake)
            self._wait(lambda: call.done() or superseded(), 2 * CALL_TIMEOUT_SECONDS)
            if not call.done():
                if self._leases.is_other_server:
                    # If the call stayed open, it could later overwrite what the next update says.
                    call.cancel()
                else:
                    self._overtaken = [*self._open_calls(), call]
                return None
            reply: bots_pb2.BotSession = call.result()
        if self._backoff and self._name:
            log.info("the server is back")
        self._backoff = 0.0
        return reply

    def _open_calls(self) -> list[Future[Any]]:
        return [call for call in self._overtaken if not call.done()]

    def _register(self) -> None:
        settings, worker, told = self._settings, self._description.worker, self._status()
        session = bots_pb2.BotSession(bot_id=settings.id, status=told, worker=worker)
        request = bots_pb2.CreateBotSessionRequest(parent=settings.parent, bot_session=session)
        if (reply := self._call("CreateBotSession", request, lambda: False)) is not None:
            self._name, self._told_worker, self._told_status = reply.name, worker, told
            self.has_registered = True
            log.info("registered with %s", clip(settings.remote.address), extra={"bot": settings.id})
            self._take(reply, session)

    def _update(self) -> None:
        request = bots_pb2.UpdateBotSessionRequest(name=self._name)
        session = request.bot_session
        session.name, session.bot_id, session.version = self._name, self._settings.id, self._version
        has_results = self._leases.list_in(session)
        # This comes after the leases, so that a device is reported as broken no later than the lease that broke it is
        # reported as ended.
        self._apply_changes()
        worker, session.status = self._description.worker, self._status()
        request.update_mask.paths.extend(["status", "leases"])
        if worker is not self._told_worker or self._leases.is_other_server:
            session.worker.CopyFrom(worker)
            request.update_mask.paths.append("worker")
        has_news = has_results or worker is not self._told_worker or session.status != self._told_status
        if worker is not self._told_worker:
            # If the reply is lost, we cannot know which description the server has.
            self._told_worker = None
        sent_at, is_last_word = time.monotonic(), not self._open_calls()
        # The next update may overtake this one only if this one has no news.
        try:
            reply = self._call("UpdateBotSession", request, lambda: not has_news and self._has_news())
        except (MessageTooLarge, ProxyTooLarge) as error:
            self._leases.send_less(session, error)
            raise
        if reply is None:
            return
        self._told_worker, self._told_status = worker, session.status
        has_new_work = self._take(reply, session)
        if session.status == bots_pb2.BOT_TERMINATING and not (self._held or is_last_word):
            # The overtaken update may reach the server after this one, and say that the bot is well.
            self._told_status = bots_pb2.BOT_STATUS_UNSPECIFIED
            self._wait(lambda: not self._open_calls(), FAREWELL_REPEATED_AFTER_SECONDS)
        elif len(self._held) >= self._settings.slots and (has_news or has_new_work):
            self._wait(self._has_news, min(FULL_BOT_DELAY_SECONDS, self._period))
        elif not (has_news or has_new_work):
            self._wait(self._has_news, sent_at + self._period - time.monotonic())

    def _take(self, reply: bots_pb2.BotSession, sent: bots_pb2.BotSession) -> bool:
        """Acts on a reply, and returns whether it brought a new lease."""
        if reply.HasField("expire_time") and (left := reply.expire_time.ToMilliseconds() / 1000 - time.time()) > 0:
            self._period = min(self._settings.update_period, max(left / 3, 0.1))
        self._version = reply.version
        new = self._leases.take(reply, sent, self._name, self._settings.parent)
        self._apply_changes()
        for chore in self._leases.take_chores():
            self._slots.submit(chore).add_done_callback(self.wake)
        for held in new:
            held.on_holdup = self.wake
            self._slots.submit(self._work_on, held).add_done_callback(self.wake)
        return bool(new)

    def _recover(self, error: MatchyardError) -> None:
        """Waits before the next try, or raises if another try cannot help."""
        address = clip(self._settings.remote.address)
        if error.code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
            raise SetupError(f"{address} refused this bot: {error}") from None
        # Once there is a session, the address is known to be right, so UNIMPLEMENTED then comes from a proxy that has
        # lost its route.
        if not self._name and error.code == Code.UNIMPLEMENTED:
            raise SetupError(f"{address} does not serve the Bots API: check --remote") from None
        if self._name and error.code == Code.ABORTED:
            raise SetupError(f"another bot has taken the id '{self._settings.id}': give each its own --id") from None
        if not self._name and error.code in (Code.INVALID_ARGUMENT, Code.ALREADY_EXISTS):
            raise SetupError(f"{address} refused this bot: {error}") from None
        if self._name and error.code in _SESSION_UNKNOWN:
            log.warning("the session has ended, so its work is stopped: %s", error)
            self._abandon_leases()
            self._name = ""
        elif not self._backoff:
            is_doubtful = not self._name and isinstance(error, ProxyError)
            log.warning("%s; trying again%s", error, ", but check --remote" if is_doubtful else "")
        is_racing = self._held and error.code == Code.UNAVAILABLE
        longest = BUSY_BACKOFF_SECONDS_MAX if is_racing else BACKOFF_SECONDS_MAX
        self._backoff = min(max(2 * self._backoff, BACKOFF_SECONDS_MIN), longest)
        self._wait(lambda: False, self._backoff * random.uniform(0.5, 1))

    def _abandon_leases(self) -> None:
        # The bot takes no work until these have gone, so a job's own grace counts only up to the bot's.
        self._leases.abandon(self._settings.grace)
        while self._leases.count_unfinished():
            self._wakeup.wait()

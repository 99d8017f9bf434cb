"""Puts a bot together from its parts, and runs it until it is told to stop."""

import contextlib
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable

from ..client.connection import Connection
from ..common.text import count
from .devices.attached import AttachedDevices
from .devices.probes import check_pairs
from .execution.selection import Executors
from .inputs.disk_budget import DiskBudget
from .outputs.live_logs import LiveLogs
from .persistent.pool import CHECK_SECONDS
from .runner import Runner
from .secret_variables import read_secret
from .self_test import REPEAT_SECONDS
from .session.conversation import Session
from .session.description import Describer, with_standard_keys
from .session.health import Health
from .session.host_properties import host_properties
from .settings import Settings
from .system.hooks import kill_hooks
from .system.shortages import started_threads
from .system.work_folder import WorkDir

log = logging.getLogger(__name__)

# This is short because the runner tries again, and it notices a cancellation only between tries.
_TRANSFER_PATIENCE_SECONDS = 2.0
# A try at connecting that began during a cut may never be answered, and must not keep the bot away after it.
_CONNECT_SECONDS = 4.0
_FILES_PER_SLOT = 8


class Bot:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._host = with_standard_keys(host_properties(settings))
        self._closing = threading.Event()
        self._session: Session | None = None
        self._connections: list[Connection] = []
        self.is_making_way = self.is_told_to_stop = False
        check_pairs(self._host)
        for name, path in settings.secrets.items():
            read_secret(name, path)

    @property
    def has_registered(self) -> bool:
        return self._session is not None and self._session.has_registered

    def make_way(self) -> None:
        """Makes `run` return once the running jobs have ended, however long they take."""
        self.is_making_way = True
        if self._session:
            self._session.leave_when_done()

    def renew_certificates(self) -> None:
        for connection in self._connections:
            connection.renew_certificates()

    def _leave(self, *, at_once: bool = False) -> None:
        assert self._session
        self.is_told_to_stop = True
        self._session.leave(at_once=at_once)

    def run(self, *, exit_with_stdin: bool = False) -> None:
        """Returns when the bot has left the server. Call it on the main thread, because it handles signals."""
        settings = self.settings
        os.umask(0o022)
        _allow_open_files(256 + _FILES_PER_SLOT * (settings.slots + settings.persistent_workers))
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(
                Connection(
                    settings.remote, patience_seconds=_TRANSFER_PATIENCE_SECONDS, connect_seconds=_CONNECT_SECONDS
                )
            )
            cas = connection
            if settings.remote_cas:
                cas = stack.enter_context(Connection(settings.remote_cas, patience_seconds=_TRANSFER_PATIENCE_SECONDS))
            work_dir = stack.enter_context(contextlib.closing(WorkDir(settings.work_dir)))
            stack.callback(kill_hooks)
            stack.callback(self._closing.set)
            self._session = session = Session(settings, connection)
            self._connections = list({connection, cas})
            if self.is_making_way:
                return
            self._devices = AttachedDevices(settings, len(self._host), session.describe_again)
            self._health = Health(settings, self._closing, session.describe_again)
            disk_budget = DiskBudget(settings.storage_bytes_max)
            executors = Executors(settings, work_dir, disk_budget, session.describe_again)
            stack.callback(executors.close)
            runner = Runner(
                settings,
                work_dir,
                disk_budget,
                cas,
                executors,
                self._devices,
                LiveLogs(connection),
                self._health,
                session.describe_again,
            )
            if runner.workers:
                stack.callback(runner.workers.close)
                self._every(CHECK_SECONDS, runner.workers.retire_unused)
            describer = Describer(settings, self._host, executors.default.name)
            slots = stack.enter_context(started_threads(settings.slots, "slot"))
            self._start_periodic_checks()
            self._every(REPEAT_SECONDS, runner.self_test.repeat_if_failed)
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: self._leave())
            if exit_with_stdin:
                threading.Thread(target=self._leave_with_stdin, name="stdin", daemon=True).start()
            how = "running nothing (--dummy)" if settings.dummy else f"sandbox {executors.default.name}"
            log.info("starting with %s, %s", count(settings.slots, "slot"), how)
            session.run(
                lambda: describer.describe(self._devices.reported(), self._health.complaint, runner.warm_keys()),
                runner.run,
                slots,
            )

    def _start_periodic_checks(self) -> None:
        settings = self.settings
        if settings.health_command:
            self._health.check_health()
            self._every(settings.health_period, self._health.check_health)
        for command in dict.fromkeys(settings.device_probes):
            self._every(settings.probe_period, self._devices.probe, command)
        if settings.before_lease or settings.after_lease:
            self._every(min(settings.recovery_period, settings.probe_period), self._devices.recover)

    def _every(self, seconds: float, chore: Callable[..., None], *arguments: str) -> None:
        def repeat() -> None:
            while not self._closing.wait(seconds):
                try:
                    chore(*arguments)
                except OSError as error:
                    log.warning("%s", error)

        threading.Thread(target=repeat, name=chore.__name__, daemon=True).start()

    def _leave_with_stdin(self) -> None:
        """Stops the bot when stdin has input or ends.

        Input is the parent's request to stop at once. An end without input means that the parent was killed, so running
        jobs may finish, and the parent's next run collects their results.
        """
        is_asked = False
        with contextlib.suppress(OSError):
            is_asked = bool(os.read(0, 1))
        self._leave(at_once=is_asked)


def _allow_open_files(wanted: int) -> None:
    """Raises the bot's own limit on open files. The launcher raises the limit for commands."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))

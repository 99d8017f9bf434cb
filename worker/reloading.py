"""Runs a bot, and on SIGHUP gives it new certificates, or replaces it with one that has new settings."""

import logging
import queue
import signal
import threading
from collections.abc import Callable

from ..client.connection import Connection
from ..common.errors import MatchyardError, SetupError
from ..common.hangup import hangup_handler
from .bot import Bot
from .settings import Settings

log = logging.getLogger(__name__)


class ReloadingBot:
    def __init__(self, settings: Settings, read_settings: Callable[[], Settings]) -> None:
        """`read_settings` raises `SetupError` for a bad file."""
        self._read_settings = read_settings
        self._bot = Bot(settings)
        self._wanted = settings
        self._changing = threading.Lock()
        self._hangups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self, *, exit_with_stdin: bool = False) -> None:
        """Returns when the bot has left for good. Call it on the main thread, because it handles signals."""
        signal.signal(signal.SIGHUP, hangup_handler(lambda: self._hangups.put(None)))
        threading.Thread(target=self._keep_reloading, name="reload", daemon=True).start()
        proven: Settings | None = None
        while True:
            bot = self._bot
            try:
                bot.run(exit_with_stdin=exit_with_stdin)
            except SetupError as error:
                if proven is None or bot.has_registered or bot.is_told_to_stop:
                    raise
                log.error("the new settings do not work, so the old ones stay: %s", error)
                self._wanted, proven = proven, None
            else:
                if not bot.is_making_way:
                    return
                proven = bot.settings if bot.has_registered else proven
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if bot.is_told_to_stop:
                return
            with self._changing:
                self._bot = Bot(self._wanted)

    def _keep_reloading(self) -> None:
        while True:
            self._hangups.get()
            try:
                self._reload()
            except MatchyardError as error:
                log.error("not reloaded, so the old settings and certificates stay: %s", error)

    def _reload(self) -> None:
        settings = self._read_settings()
        Bot(settings)  # This checks the properties and secrets, and a connection checks its address and files.
        for remote in filter(None, [settings.remote, settings.remote_cas]):
            Connection(remote).close()
        with self._changing:
            self._wanted = settings
            if settings == self._bot.settings:
                self._bot.renew_certificates()
                log.info("reloaded the certificates; the settings have not changed")
            else:
                log.info("reloaded the settings, which apply once the running jobs have ended")
                self._bot.make_way()

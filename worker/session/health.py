"""Remembers whether the bot is fit to take work, by its own self-test and by the operator's `--health-command`."""

import logging
import threading
from collections.abc import Callable

from ..settings import Settings
from ..system.hooks import HookFailed, run_hook

log = logging.getLogger(__name__)


class Health:
    """`on_change` is called whenever `complaint` has changed. Once `closing` is set, results are ignored."""

    def __init__(self, settings: Settings, closing: threading.Event, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self._closing = closing
        self._on_change = on_change
        self._lock = threading.Lock()
        self._hook_failure = ""
        # What the last self-test found wrong.
        self.fault = ""
        # Why the bot is unhealthy, in words that read on from "the bot's". It is empty for a healthy bot.
        self.complaint = ""

    def check_health(self) -> None:
        settings, failure = self._settings, ""
        try:
            run_hook(settings.health_command, settings.hook_timeout, {"MATCHYARD_BOT_ID": settings.id})
        except HookFailed as error:
            failure = f"health command {error}"
        self._hook_failure = failure
        self._conclude()

    def set_fault(self, fault: str) -> None:
        self.fault = fault
        self._conclude()

    def _conclude(self) -> None:
        with self._lock:
            complaint = self.fault or self._hook_failure
            if complaint != self.complaint and not self._closing.is_set():
                if complaint:
                    log.warning("taking no work: the %s", complaint)
                else:
                    log.info("healthy again")
                self.complaint = complaint
                self._on_change()

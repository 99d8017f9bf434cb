"""Runs the operator's `--health-command`, and remembers whether the bot is fit to take work."""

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
        # Why the bot is unhealthy. It is empty for a healthy bot.
        self.complaint = ""

    def check_health(self) -> None:
        settings, complaint = self._settings, ""
        try:
            run_hook(settings.health_command, settings.hook_timeout, {"MATCHYARD_BOT_ID": settings.id})
        except HookFailed as error:
            complaint = f"health command {error}"
        if complaint != self.complaint and not self._closing.is_set():
            if complaint:
                log.warning("taking no work: the %s", complaint)
            else:
                log.info("healthy again")
            self.complaint = complaint
            self._on_change()

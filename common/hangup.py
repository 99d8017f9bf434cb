"""Tells the two meanings of SIGHUP apart: an operator asks for a reload, or the process's terminal has closed."""

import os
import signal
from collections.abc import Callable


def hangup_handler(reload: Callable[[], None]) -> Callable[..., None]:
    """Returns a handler that calls `reload`, or sends this process SIGTERM once the terminal of its log has closed."""
    has_terminal, is_stopping = os.isatty(2), False

    def handle(*_: object) -> None:
        nonlocal is_stopping
        if not has_terminal or os.isatty(2):
            reload()
        elif not is_stopping:  # Both the kernel and the shell send the signal.
            is_stopping = True
            signal.raise_signal(signal.SIGTERM)

    return handle

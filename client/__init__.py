"""The Python API: `from matchyard.client import Client, Command`. `docs/python.md` is its manual.

Names are imported on first use, so that the bot and `--help` do not pay for what they never touch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..common.errors import MatchyardError
    from ..storage.digests import Digest
    from .client import Client
    from .command import Command
    from .connection import Remote
    from .values import (
        Attempt,
        Availability,
        Bot,
        BotEvent,
        Device,
        Explanation,
        History,
        Job,
        JobPage,
        JobState,
        LogChunk,
        Operation,
        Output,
        Reason,
        Resource,
        Result,
        Rollout,
        Verdict,
    )

__all__ = [
    "Attempt",
    "Availability",
    "Bot",
    "BotEvent",
    "Client",
    "Command",
    "Device",
    "Digest",
    "Explanation",
    "History",
    "Job",
    "JobPage",
    "JobState",
    "LogChunk",
    "MatchyardError",
    "Operation",
    "Output",
    "Reason",
    "Remote",
    "Resource",
    "Result",
    "Rollout",
    "Verdict",
]

_MODULES = {
    "Client": ".client",
    "Command": ".command",
    "Digest": "..storage.digests",
    "MatchyardError": "..common.errors",
    "Remote": ".connection",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES.get(name, ".values"), __name__), name)

"""Runs the core: gives it events and the time, stores its decisions, and wakes whoever waits for them.

The rest of the server uses only the names below. Requests go in and read-only messages come out, so no caller holds an
object of the core or needs to know when a commit happens.
"""

from ...common.limits import LABEL_CHARS_MAX
from ..core.model import Policy, UserLimits
from ..core.offers import Offer, parse_offer
from ..core.scaling.entries import BOTS_PER_ENTRY_MAX, Failure, OnDemand
from .bots.sessions import BotReply
from .engine import Engine
from .state.counters import Counters
from .state.live_logs import LiveLogs
from .state.resources import Resources
from .state.result_writers import ResultWriters
from .state.state import random_id

__all__ = [
    "BOTS_PER_ENTRY_MAX",
    "LABEL_CHARS_MAX",
    "BotReply",
    "Counters",
    "Engine",
    "Failure",
    "LiveLogs",
    "Offer",
    "OnDemand",
    "Policy",
    "Resources",
    "ResultWriters",
    "UserLimits",
    "parse_offer",
    "random_id",
]

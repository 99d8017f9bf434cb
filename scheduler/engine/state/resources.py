"""What a server has whether or not it is the one that schedules."""

from dataclasses import dataclass

from ....storage.server import Storage
from ....storage.server.action_cache import ActionCache
from ...core.model import Policy
from ...startup.config import Config
from .counters import Counters
from .live_logs import LiveLogs


@dataclass(frozen=True)
class Resources:
    config: Config
    policy: Policy
    retention_seconds: float
    storage: Storage
    cache: ActionCache
    live_logs: LiveLogs
    counters: Counters
    # The dashboard's address as users reach it, without a final slash; empty if there is none.
    web_url: str = ""

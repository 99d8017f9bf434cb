"""What a server has whether or not it is the one that schedules."""

from dataclasses import dataclass

from ..config import Config
from ..content import Content
from ..core.model import Policy
from .cache import ActionCache
from .spool import Spool
from .tally import Tally


@dataclass(frozen=True)
class Parts:
    config: Config
    policy: Policy
    retention_seconds: float
    content: Content
    cache: ActionCache
    spool: Spool
    tally: Tally
    # The dashboard's address as users reach it, without a final slash; empty if there is none.
    web_url: str = ""

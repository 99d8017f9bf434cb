"""What a server is started with."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One field for each flag of `matchyard server`, which has the defaults."""

    listen: str
    transport: str
    receive_window: int
    http: str
    public_url: str
    data_dir: Path
    config: Path | None
    max_storage: int
    max_action_cache: int | None
    max_history: int | None
    max_builds: int
    fetch_from: tuple[str, ...]
    fetch_proxy: str
    unmatched_timeout: float
    unwatched_timeout: float
    bot_timeout: float
    job_retention: float
    fsync: bool
    cpu_affinity: bool
    insecure: bool
    auth: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    store: str
    blobs: str
    peer_listen: str
    advertise: str

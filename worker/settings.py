"""The settings that an operator chooses for one bot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..client.connection import Remote
from ..common.limits import BLOB_BYTES_MAX, GIB

Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Durations are in seconds. `docs/bots.md` describes each field as its flag."""

    remote: Remote
    remote_cas: Remote | None = None
    id: str
    parent: str = ""
    work_dir: Path
    slots: int = 1
    properties: Pairs = ()
    dummy: bool = False
    update_period: float = 1.0
    stop_timeout: float = 30.0
    exit_when_idle: float | None = None
    grace: float = 10.0
    storage_bytes_max: int = 20 * GIB
    output_bytes_max: int = BLOB_BYTES_MAX

    sandbox: str = "auto"
    sandbox_mounts: Sequence[Path] = ()
    allow_network: bool = True
    image_folders: Mapping[str, Path] = field(default_factory=dict)
    image_wrappers: Mapping[str, str] = field(default_factory=dict)
    pull_images: Sequence[str] = ()
    registry_auth: Path | None = None
    secrets: Mapping[str, Path] = field(default_factory=dict)

    persistent_workers: int = 0
    persistent_worker_idle: float = 600.0
    # None stands for a quarter of the host's memory.
    persistent_worker_memory: int | None = None

    devices: Sequence[tuple[str, Pairs]] = ()
    device_probes: Sequence[str] = ()
    probe_period: float = 10.0
    device_grace: float = 0.0
    before_lease: str = ""
    after_lease: str = ""
    recovery_period: float = 300.0
    health_command: str = ""
    health_period: float = 30.0
    hook_timeout: float = 300.0

    def private_paths(self) -> list[Path]:
        """Lists the files and folders that no sandboxed action may see."""
        remotes = [self.remote, self.remote_cas or self.remote]
        credentials = [path for remote in remotes for path in (remote.auth_token, remote.client_key) if path]
        return [self.work_dir, *credentials, *filter(None, [self.registry_auth]), *self.secrets.values()]

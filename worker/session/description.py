"""What a bot says of itself so that servers can place it: its version, its work folder, and the standard key names."""

import hashlib
import importlib.metadata
from pathlib import Path

from ...protos import dialect
from ..settings import Pairs, Settings

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_STANDARD_KEYS = {"os": "OSFamily", "isa": "ISA", "Arch": "ISA"}


def with_standard_keys(host: Pairs) -> Pairs:
    """Adds the REAPI lexicon's spellings, which our server reads as the same keys and BuildGrid matches on."""
    return list(dict.fromkeys([*host, *((_STANDARD_KEYS[key], value) for key, value in host if key in _STANDARD_KEYS)]))


def identity_configs(settings: Settings) -> Pairs:
    """Call it with the work folder locked."""
    configs = [
        (dialect.VERSION, "matchyard " + importlib.metadata.version("matchyard")),
        (dialect.UPDATE_PERIOD, f"{settings.update_period:.3f}"),
    ]
    # The folder's path and contents would be the same on a cloned host, but the running kernel is not.
    if _BOOT_ID.exists():
        folder = settings.work_dir.stat()
        lock = f"{_BOOT_ID.read_text()} {folder.st_dev} {folder.st_ino}"
        configs.append((dialect.WORK_LOCK, hashlib.sha256(lock.encode()).hexdigest()[:32]))
    return configs

"""Builds the description that a bot sends to the server: its host, its devices, and what it supports."""

import hashlib
import importlib.metadata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ...protos import bots_pb2, dialect
from ...storage.digests import FUNCTIONS_BY_NAME
from ..settings import Pairs, Settings

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_STANDARD_KEYS = {"os": "OSFamily", "isa": "ISA", "Arch": "ISA"}


class Description(NamedTuple):
    worker: bots_pb2.Worker
    # Why the bot is unhealthy. It is empty for a healthy bot.
    complaint: str


class Describer:
    """Builds the bot's description. Create it while the work folder is locked, since it names that lock."""

    def __init__(self, settings: Settings, host: Pairs, sandbox_name: str) -> None:
        self._host = _device(settings.id, host)
        self._configs = [
            (dialect.CAPACITY, str(settings.slots)),
            (dialect.HOLD_WHILE_BUSY, "true"),
            (dialect.KEEPS_RESULTS, "true"),
            *_identity_configs(settings),
            # With these two, the server gives the bot only actions whose settings it can honour.
            (dialect.REVISION, dialect.CURRENT_REVISION),
            (dialect.SANDBOX, sandbox_name),
            # `-w container-image` replaces these names among the properties, but the server still has to know them.
            *((dialect.SERVED_IMAGE, name) for name in {**settings.image_folders, **settings.image_wrappers}),
            *((dialect.PULLS_IMAGES, prefix) for prefix in settings.pull_images),
            *((dialect.DIGEST_FUNCTION, name) for name in FUNCTIONS_BY_NAME),
        ]
        if settings.remote_cas is None:
            self._configs.append((dialect.CARRY_BLOBS, "true"))

    def describe(self, devices: Mapping[str, Pairs], complaint: str, warm_keys: Iterable[str] = ()) -> Description:
        configs = [*self._configs, (dialect.UNHEALTHY_REASON, complaint)] if complaint else self._configs
        configs = [*configs, *((dialect.WARM, key) for key in sorted(set(warm_keys)))]
        for handle, pairs in devices.items():
            if hardware_id := dict(pairs).get(dialect.HARDWARE_ID_OF):
                configs.append((dialect.HARDWARE_ID_OF + handle, hardware_id))
        worker = bots_pb2.Worker(
            devices=[self._host, *(_device(handle, pairs) for handle, pairs in devices.items())],
            configs=[bots_pb2.Worker.Config(key=key, value=value) for key, value in configs],
        )
        return Description(worker, complaint)


def _device(handle: str, pairs: Pairs) -> bots_pb2.Device:
    properties = [
        bots_pb2.Device.Property(key=key, value=value) for key, value in pairs if key != dialect.HARDWARE_ID_OF
    ]
    return bots_pb2.Device(handle=handle, properties=properties)


def with_standard_keys(host: Pairs) -> Pairs:
    """Adds the REAPI lexicon's spellings of the keys. BuildGrid needs them, and our server ignores the repeats."""
    return list(dict.fromkeys([*host, *((_STANDARD_KEYS[key], value) for key, value in host if key in _STANDARD_KEYS)]))


def _identity_configs(settings: Settings) -> Pairs:
    configs = [
        (dialect.VERSION, "matchyard " + importlib.metadata.version("matchyard")),
        (dialect.UPDATE_PERIOD, f"{settings.update_period:.3f}"),
    ]
    # A cloned host has a work folder with the same path and contents, but it has another boot id.
    if _BOOT_ID.exists():
        folder = settings.work_dir.stat()
        lock = f"{_BOOT_ID.read_text()} {folder.st_dev} {folder.st_ino}"
        configs.append((dialect.WORK_LOCK, hashlib.sha256(lock.encode()).hexdigest()[:32]))
    return configs

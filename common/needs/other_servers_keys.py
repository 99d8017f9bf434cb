"""The platform keys of other servers, and what they mean here. `docs/moving.md` lists them.

BuildBuddy ignores the case of keys and the spaces around values, so we do too.
"""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from ..errors import BadRequest
from ..text import clip
from .comparisons import AMOUNT_SCALE, format_amount
from .masking import masked
from .run_settings import BLOCK_NETWORK, ROOT_PATH, USER, read_run_settings
from .vocabulary import CPU, GRACE, IMAGE, MEMORY, POOL

Pairs = tuple[tuple[str, str], ...]
Amounts = tuple[tuple[str, int], ...]

# Values that mean "no preference" elsewhere. They are matched like any other where a bot reports them.
NO_IMAGE, DEFAULT_POOL = (IMAGE, "none"), (POOL, "default")

_IGNORED_PREFIXES = ("docker", "label:", "persistentworker", "container-registry-", "debug-", "gce")
_IGNORED = {
    # Google's RBE and EngFlow.
    *("cache-silo", "cache-silo-key", "reproxy-version", "jdk-version", "sandboxallowed"),
    # BuildBuddy.
    *("workload-isolation-type", "estimatedfreediskbytes", "use-self-hosted-executors", "originalpool"),
    *("persistent-workers", "runner-recycling-key", "runner-recycling-max-wait", "runner-crashed-exit-codes"),
    *("preserve-workspace", "clean-workspace-inputs", "nonroot-workspace", "overlayfs-workspace", "enable-vfs"),
    *("remote-snapshot-save-policy", "snapshot-read-policy", "use-oci-fetcher", "default-timeout", "retry"),
    *("recycle-runner", "transient-error-exit-codes", "affinity-routing"),
    # Buildfarm.
    *("max-cores", "max-mem", "linux-sandbox", "fake-hostname", "tmpfs", "as-nobody", "process-wrapper", "skip-sleep"),
    # NativeLink.
    *("network_kbps", "disk_read_iops", "disk_read_bps", "disk_write_iops", "disk_write_bps", "shm_size", "lre-rs"),
    # Pants.
    "target_platform",
}
_SIZE = re.compile(r"((?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:e\+?[0-9]{1,2})?) ?([a-z]{0,3})")
_CORES = {"": Decimal(1), "m": Decimal("0.001")}
# To BuildBuddy, 1GB and 1GiB are both 1024³ bytes.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgtp", start=1) for suffix in ("", "b", "i", "ib")
}
_COMPUTE_UNIT_BYTES = 2_500_000_000


class Translation(NamedTuple):
    meaning: str  # Completes "KEY=VALUE …".
    needs: Pairs = ()
    settings: Pairs = ()
    minimums: Amounts = ()  # Needed and held like `resources:*`, but no cap.
    estimates: Amounts = ()  # Held on bots that count them. They never leave a job without a bot.
    default_estimates: Amounts = ()  # For resources that have no other estimate.


IGNORED = Translation("is ignored")


def translator(key: str) -> Callable[[str], Translation] | None:
    """What reads the values of this key, if it is another server's. That raises BadRequest for a malformed value."""
    key = key.lower()
    if key in _TRANSLATORS:
        return _TRANSLATORS[key]
    return _ignored if key in _IGNORED or key.startswith(_IGNORED_PREFIXES) else None


def note(key: str, value: str, meaning: str) -> str:
    return f"{clip(key)}={clip(masked(key, value))} {meaning}"


def _ignored(value: str) -> Translation:
    return IGNORED


def _amount(value: str, units: dict[str, Decimal] | dict[str, int], example: str) -> int:
    match = _SIZE.fullmatch(value.lower())
    if not match or match[2] not in units:
        raise BadRequest(f"write an amount such as {example}")
    return math.ceil(Decimal(match[1]) * units[match[2]] * AMOUNT_SCALE)


def _listed(amounts: Amounts) -> str:
    return " and ".join(f"{key}={format_amount(amount)}" for key, amount in amounts)


def _minimum(key: str, units: dict[str, Decimal] | dict[str, int], example: str) -> Callable[[str], Translation]:
    def translate(value: str) -> Translation:
        amounts = ((key, _amount(value, units, example)),)
        return Translation(f"is read as {_listed(amounts)}" + (", with no cap" * (key == MEMORY)), minimums=amounts)

    return translate


def _estimate(key: str, units: dict[str, Decimal] | dict[str, int], example: str) -> Callable[[str], Translation]:
    def translate(value: str) -> Translation:
        amounts = ((key, _amount(value, units, example)),)
        return Translation(f"is read as an estimate of {_listed(amounts)}", estimates=amounts)

    return translate


def _compute_units(value: str) -> Translation:
    units = _amount(value, {"": 1}, "2 or 0.5")
    amounts = ((CPU, units), (MEMORY, units * _COMPUTE_UNIT_BYTES))
    return Translation(f"is read as an estimate of {_listed(amounts)}", default_estimates=amounts)


def _same_as(key: str) -> Callable[[str], Translation]:
    return lambda value: Translation(f"is read as {key}={clip(value)}", needs=((key, value),))


def _pool(value: str) -> Translation:
    # BuildBuddy lowers a pool's name and EngFlow does not, so either spelling fits.
    is_name = re.fullmatch(r"[\w.-]+", value) is not None
    return _same_as(POOL)("|".join(dict.fromkeys([value, value.lower()])) if is_name else value)


def _setting(key: str, meaning: str) -> Callable[[str], Translation]:
    def translate(value: str) -> Translation:
        read_run_settings([(key, value)])
        return Translation(meaning, settings=((key, value),))

    return translate


def _switch(when_true: Translation, when_false: Translation) -> Callable[[str], Translation]:
    def translate(value: str) -> Translation:
        if value.lower() not in ("true", "false", "1", "0"):
            raise BadRequest("write true or false")
        return when_true if value.lower() in ("true", "1") else when_false

    return translate


_TRANSLATORS: dict[str, Callable[[str], Translation]] = {
    "estimatedcpu": _estimate(CPU, _CORES, "2, 0.5 or 4000m"),
    "estimatedmemory": _estimate(MEMORY, _BYTES, "500MB or 4GB"),
    "estimatedcomputeunits": _compute_units,
    "min-cores": _minimum(CPU, {"": 1}, "4"),
    "cores": _minimum(CPU, {"": 1}, "4"),
    "cpu_count": _minimum(CPU, {"": 1}, "4"),
    "min-mem": _minimum(MEMORY, _BYTES, "2147483648, in bytes"),
    "memory_kb": _minimum(MEMORY, {"": 1024}, "2097152, in KiB"),
    "gpu_count": _minimum("resources:gpu", {"": 1}, "1"),
    "pool": _pool,
    "osfamily": _same_as("os"),
    "arch": _same_as("isa"),
    "cpu_arch": _same_as("isa"),
    "container-image": _same_as(IMAGE),
    "dockernetwork": lambda value: Translation("is read as dockerNetwork", settings=(("dockerNetwork", value),)),
    "dockeruser": _setting(USER, "is the user that the command runs as"),
    "dockerrunasroot": _switch(
        Translation("runs the command as root", settings=((USER, "root"),)), Translation("is the default")
    ),
    "block-network": _switch(
        Translation("keeps the command off the network", settings=((BLOCK_NETWORK, "true"),)),
        Translation("is read as network=on", settings=(("network", "on"),)),
    ),
    "inputrootabsolutepath": _setting(ROOT_PATH, "is where the command finds its inputs"),
    GRACE: _setting(GRACE, "is the time between SIGTERM and SIGKILL"),
}

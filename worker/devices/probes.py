"""The probes that find attached devices. A probe uses adb, nvidia-smi, or any command that prints JSON."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ...common.errors import BadRequest
from ...common.limits import KEY_CHARS_MAX, NAME_CHARS_MAX, VALUE_CHARS_MAX
from ...common.text import checked_text, clip
from ...protos import dialect
from ..settings import Pairs
from ..system.hooks import HookFailed, run_hook

PropertiesByHandle = dict[str, Pairs]

# The bot itself acts on these properties.
KIND, ANDROID, NVIDIA = "kind", "android", "nvidia"
NODE = "node"

_ADB_TIMEOUT_SECONDS = 20.0
_ANDROID_PROPERTIES = {
    "ro.product.model": "model",
    "ro.product.manufacturer": "manufacturer",
    "ro.build.version.sdk": "api",
    "ro.build.version.release": "android",
}
_GETPROP_LINE = re.compile(r"^\[([^\]]+)\]: \[(.*)\]\s*$", re.MULTILINE)
_NVIDIA_QUERY = "--query-gpu=uuid,index,pci.bus_id,memory.total,driver_version,compute_cap,name"
_NO_REASON = (False, "false", "0", "")
_JSON_FORM = '[{"handle": "NAME", "properties": {"KEY": "VALUE"}}]'


def check_pairs(pairs: Pairs) -> None:
    for key, value in pairs:
        if not 0 < len(checked_text(key)) <= KEY_CHARS_MAX:
            raise BadRequest(f"a property's key has 1 to {KEY_CHARS_MAX} characters, unlike '{clip(key)}'")
        if len(checked_text(value)) > VALUE_CHARS_MAX:
            raise BadRequest(f"the value of '{clip(key)}' is over {VALUE_CHARS_MAX} characters")


def add_device(found: PropertiesByHandle, handle: str, pairs: Pairs) -> None:
    """Adds a device, or raises if the server would refuse it. A refusal by the server would end the session."""
    if not 0 < len(checked_text(handle)) <= NAME_CHARS_MAX:
        raise BadRequest(f"a device's handle has 1 to {NAME_CHARS_MAX} characters, unlike '{clip(handle)}'")
    if handle in found:
        raise BadRequest(f"two devices have the handle '{clip(handle)}'")
    check_pairs(pairs)
    found[handle] = pairs


def probe_for(command: str, timeout: float) -> Callable[[], PropertiesByHandle]:
    """Returns the probe for a `--device-probe` value. The probe raises HookFailed or BadRequest when it fails."""
    if command == "adb":
        return _Adb().probe
    if command == "nvidia-smi":
        return lambda: _nvidia(timeout)
    return lambda: parse_devices(run_hook(command, timeout))


def _object(members: list[tuple[str, object]]) -> dict[str, object]:
    if len(named := dict(members)) < len(members):
        ((key, _),) = Counter(key for key, _ in members).most_common(1)
        raise BadRequest(f"an object has '{clip(key)}' twice: give several values as a list")
    return named


def parse_devices(text: str) -> PropertiesByHandle:
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise BadRequest("its output is not UTF-8")
    try:
        # Numbers stay as they were written: version 15.10 is not 15.1.
        listed = json.loads(text.removeprefix("\ufeff"), parse_float=str, parse_int=str, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"its output is not JSON ({clip(str(error))}); print {_JSON_FORM}") from None
    if not isinstance(listed, list):
        raise BadRequest(f"its output is not a list; print {_JSON_FORM}")
    found: PropertiesByHandle = {}
    for device in listed:
        fields = device if isinstance(device, dict) else {}
        handle, properties = fields.get("handle"), fields.get("properties", {})
        if not (isinstance(handle, str) and isinstance(properties, dict)) or fields.keys() - {"handle", "properties"}:
            raise BadRequest(f"{clip(json.dumps(device))} is not a device; print {_JSON_FORM}")
        pairs = []
        for key, values in properties.items():
            for value in values if isinstance(values, list) else [values]:
                if isinstance(value, dict | list):
                    raise BadRequest(f"property '{clip(key)}' is not a string, a number or a list of them")
                if value is not None and not (key == dialect.OUT_OF_SERVICE and value in _NO_REASON):
                    pairs.append((key, value if isinstance(value, str) else json.dumps(value)))
        add_device(found, handle, pairs)
    return found


def _slug(text: str) -> str:
    """Writes 'Pixel 8 Pro' as pixel-8-pro, which needs no quoting."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")


class _Adb:
    """Asks each phone about itself once, and again after it has been away."""

    def __init__(self) -> None:
        self._known: PropertiesByHandle = {}

    def probe(self) -> PropertiesByHandle:
        found: PropertiesByHandle = {}
        known, self._known = self._known, {}
        for line in run_hook(["adb", "devices"], _ADB_TIMEOUT_SECONDS).splitlines():
            serial, tab, state = line.strip().partition("\t")
            if not tab or serial in found:
                continue
            fault = f"adb says {clip(state)}"
            if state == "device":
                try:
                    self._known[serial] = known.get(serial) or self._describe(serial)
                except HookFailed as error:
                    fault = f"getprop {error}"
            unusable = [*known.get(serial, [(KIND, ANDROID)]), (dialect.OUT_OF_SERVICE, fault)]
            add_device(found, serial, self._known.get(serial, unusable))
        return found

    @staticmethod
    def _describe(serial: str) -> Pairs:
        values = dict(_GETPROP_LINE.findall(run_hook(["adb", "-s", serial, "shell", "getprop"], _ADB_TIMEOUT_SECONDS)))
        if values.get("sys.boot_completed") != "1":
            raise HookFailed("shows that it has not finished booting")
        pairs = [(key, _slug(values[name])) for name, key in _ANDROID_PROPERTIES.items() if values.get(name)]
        abis = [("abi", abi) for abi in values.get("ro.product.cpu.abilist", "").split(",") if abi]
        return [(KIND, ANDROID), *pairs, *abis]


def _nvidia(timeout: float) -> PropertiesByHandle:
    found: PropertiesByHandle = {}
    for line in run_hook(["nvidia-smi", _NVIDIA_QUERY, "--format=csv,noheader,nounits"], timeout).splitlines():
        fields = [field.strip() for field in line.split(",", 6)]
        if len(fields) < 7 or not fields[0].startswith("GPU-"):
            continue
        uuid, index, bus, memory, driver, capability, name = fields
        model = _slug(name).removeprefix("nvidia-").removeprefix("tesla-").removeprefix("geforce-")
        pairs = [(KIND, NVIDIA), ("model", model), (NODE, f"/dev/nvidia{_minor(bus) or index}")]
        # The family is listed too, so that model=a100 finds an a100-sxm4-80gb.
        pairs += [("model", family[0])] if (family := re.match(r"[a-z]+[0-9]+[a-z]?(?=-)", model)) else []
        figures = [("memory", f"{memory}MiB"), ("driver", driver), ("compute", capability)]
        add_device(found, uuid, pairs + [(key, value) for key, value in figures if value[:1].isdigit()])
    return found


def _minor(bus: str) -> str:
    """Returns the number in the name of a GPU's device file, which may differ from its index."""
    with contextlib.suppress(OSError):
        facts = Path("/proc/driver/nvidia/gpus", bus.lower()[-12:], "information").read_text()
        if match := re.search(r"Device Minor:\s*([0-9]+)", facts):
            return match[1]
    return ""

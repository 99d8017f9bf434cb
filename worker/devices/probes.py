"""Defines what a probe is, and the probe that runs any command which prints JSON."""

import json
import re
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection

from ...common.errors import BadRequest
from ...common.limits import KEY_CHARS_MAX, NAME_CHARS_MAX, VALUE_CHARS_MAX
from ...common.text import checked_text, clip
from ...protos import dialect
from ..settings import Pairs
from ..system.hooks import run_hook

PropertiesByHandle = dict[str, Pairs]

# The bot itself acts on these properties.
KIND, ANDROID, NVIDIA = "kind", "android", "nvidia"
NODE = "node"
# This travels among a device's properties inside the bot, and goes to the server as a config.
HARDWARE_ID = dialect.HARDWARE_ID_OF

_NO_REASON = (False, "false", "0", "")
_JSON_FIELDS = {"handle", "properties", "hardware-id"}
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
    if len(dict(pairs).get(HARDWARE_ID, "")) > NAME_CHARS_MAX:
        raise BadRequest(f"the hardware id of '{clip(handle)}' is over {NAME_CHARS_MAX} characters")
    found[handle] = pairs


class Probe(ABC):
    """Any thread may call it."""

    @abstractmethod
    def refresh(self, about: Collection[str] = ()) -> None:
        """Looks again, at least at the devices `about` if any are named. Raises HookFailed or BadRequest."""

    @abstractmethod
    def devices(self, leased: Collection[str]) -> PropertiesByHandle:
        """Returns the latest findings at once. A device with several names keeps the one that is `leased`."""


class SimpleProbe(Probe):
    """A probe that finds all of its devices in one go."""

    def __init__(self) -> None:
        self._finding = threading.Lock()
        self._found: PropertiesByHandle = {}

    @abstractmethod
    def find(self) -> PropertiesByHandle: ...

    def refresh(self, about: Collection[str] = ()) -> None:
        with self._finding:
            self._found = self.find()

    def devices(self, leased: Collection[str]) -> PropertiesByHandle:
        return self._found


class CommandProbe(SimpleProbe):
    def __init__(self, command: str, timeout: float) -> None:
        super().__init__()
        self._command, self._timeout = command, timeout

    def find(self) -> PropertiesByHandle:
        return parse_devices(run_hook(self._command, self._timeout))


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
        if not (isinstance(handle, str) and isinstance(properties, dict)) or fields.keys() - _JSON_FIELDS:
            raise BadRequest(f"{clip(json.dumps(device))} is not a device; print {_JSON_FORM}")
        pairs = []
        for key, values in properties.items():
            for value in values if isinstance(values, list) else [values]:
                if isinstance(value, dict | list):
                    raise BadRequest(f"property '{clip(key)}' is not a string, a number or a list of them")
                if value is not None and not (key == dialect.OUT_OF_SERVICE and value in _NO_REASON):
                    pairs.append((key, value if isinstance(value, str) else json.dumps(value)))
        if not isinstance(hardware_id := fields.get("hardware-id") or "", str):
            raise BadRequest(f"the hardware-id of '{clip(handle)}' is not a string")
        add_device(found, handle, [*pairs, (HARDWARE_ID, hardware_id)] if hardware_id else pairs)
    return found


def slug(text: str) -> str:
    """Writes 'Pixel 8 Pro' as pixel-8-pro, which needs no quoting."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")

"""Finds Android phones through adb. A phone that adb reaches in several ways, as on USB and Wi-Fi, is one device."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ...common.limits import NAME_CHARS_MAX, VALUE_CHARS_MAX
from ...common.text import clip
from ...protos import dialect
from ..settings import Pairs
from ..system.hooks import HookFailed, run_hook
from .probes import ANDROID, HARDWARE_ID, KIND, Probe, PropertiesByHandle, add_device, slug

TIMEOUT_SECONDS_MAX = 20.0
_PROPERTIES = {
    "ro.product.model": "model",
    "ro.product.manufacturer": "manufacturer",
    "ro.build.version.sdk": "api",
    "ro.build.version.release": "android",
}
# The kernel draws its boot id at random, so it is the same over each connection to a phone, and differs between phones.
_BOOT_ID = 'echo "[boot_id]: [$(cat /proc/sys/kernel/random/boot_id 2>/dev/null)]"'
_DESCRIBE = f"getprop; {_BOOT_ID}"
# This runs during jobs too, so it asks as little as it can.
_CHECK = f'echo "[sys.boot_completed]: [$(getprop sys.boot_completed)]"; {_BOOT_ID}'
_LINE = re.compile(r"^\[([^\]]+)\]: \[(.*)\]\s*$", re.MULTILINE)
_EMULATED_HARDWARE = {"goldfish", "ranchu", "cutf_cvm", "vbox86", "redroid"}
_is_placeholder = re.compile(r"(.)\1*|0?123456789.*|.{0,3}|unknown|android|default|emulator.*", re.IGNORECASE).fullmatch
_NETWORK_NAME = re.compile(r":[0-9]+$|\._tcp\.?$")
_LOOPBACK_NAME = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\]):([0-9]{1,5})")


class _Phone(NamedTuple):
    pairs: Pairs
    serial: str
    boot_id: str
    is_emulated: bool


@dataclass(eq=False)
class _Connection:
    """One line of `adb devices`."""

    state: str
    phone: _Phone | None = None  # This is how it last described itself.
    fault: str | None = None  # It is None until the first answer, and empty while the phone works.
    question: threading.Thread | None = None


class AdbProbe(Probe):
    """Asks all phones at once, each on a thread of its own, so that one which hangs holds up no other."""

    def __init__(self, timeout: float) -> None:
        self._timeout = min(timeout, TIMEOUT_SECONDS_MAX)
        self._listing, self._lock = threading.Lock(), threading.Lock()
        self._connections: dict[str, _Connection] = {}
        self._shared_serials: set[str] = set()

    def refresh(self, about: Collection[str] = ()) -> None:
        with self._listing:
            self._list(run_hook(["adb", "devices"], self._timeout))
        with self._lock:
            serials = {one.phone.serial for name in about if (one := self._connections.get(name)) and one.phone}
            asked = {
                name: one
                for name, one in self._connections.items()
                if one.state == "device" and (not about or name in about or (one.phone and one.phone.serial in serials))
            }
            # A phone that is already known to be faulty is asked too, but its answer may wait for the next probe.
            awaited = {name: one for name, one in asked.items() if not one.fault}
            earlier = [one.question for name, one in awaited.items() if name in about and one.question]
        for question in earlier:  # It may have been answered before the job's trouble began.
            question.join()
        with self._lock:
            questions = {name: self._question(name, one) for name, one in asked.items()}
            awaited = {name: one for name, one in awaited.items() if not one.fault}
        for name in awaited:
            if not about or name in about:
                questions[name].join()

    def _list(self, output: str) -> None:
        lines = [line.strip().split("\t", 1) for line in output.splitlines() if "\t" in line.strip()]
        numbers = Counter(name for name, _ in lines)
        with self._lock:
            before, self._connections = self._connections, {}
            for name, state in lines:
                if numbers[name] > 1:
                    state = f"{numbers[name]} phones have this name, so it can reach none of them"
                old = before.get(name)
                if old and old.state == state:
                    self._connections[name] = old
                else:
                    fault = None if state == "device" else f"adb says {clip(state)}"
                    self._connections[name] = _Connection(state, old.phone if old else None, fault)

    def _question(self, name: str, connection: _Connection) -> threading.Thread:
        if not (connection.question and connection.question.is_alive()):
            question = threading.Thread(target=self._ask, args=(name, connection), name="adb", daemon=True)
            question.start()
            connection.question = question
        return connection.question

    def _ask(self, name: str, connection: _Connection) -> None:
        phone, fault = connection.phone, ""
        try:
            if not phone or connection.fault != "" or self._shell(name, _CHECK).get("boot_id", "") != phone.boot_id:
                phone = _describe(self._shell(name, _DESCRIBE))
        except HookFailed as error:
            fault = f"getprop {error}"
        with self._lock:
            connection.phone, connection.fault = phone, fault

    def _shell(self, name: str, script: str) -> dict[str, str]:
        values = dict(_LINE.findall(run_hook(["adb", "-s", name, "shell", script], self._timeout)))
        if values.get("sys.boot_completed") != "1":
            raise HookFailed("shows that it has not finished booting")
        return values

    def devices(self, leased: Collection[str]) -> PropertiesByHandle:
        with self._lock:
            known = {name: one for name, one in self._connections.items() if one.fault is not None or one.phone}
            self._note_shared_serials([one.phone for one in known.values() if one.phone and one.fault == ""])
            names_by_phone = defaultdict[object, list[str]](list)
            for name, one in known.items():
                names_by_phone[self._identity(name, one.phone)].append(name)
            found: PropertiesByHandle = {}
            for names in names_by_phone.values():
                name = min(
                    names, key=lambda n: (known[n].fault != "", n not in leased, bool(_NETWORK_NAME.search(n)), n)
                )
                add_device(found, name, self._pairs(known[name]))
            return found

    def _note_shared_serials(self, working: list[_Phone]) -> None:
        units = Counter(serial for serial, _, _ in {(one.serial, one.boot_id, tuple(one.pairs)) for one in working})
        self._shared_serials.update(serial for serial, number in units.items() if number > 1)

    def _hardware_id(self, phone: _Phone | None) -> str:
        if not phone or phone.is_emulated or _is_placeholder(phone.serial) or phone.serial in self._shared_serials:
            return ""
        return phone.serial

    def _identity(self, name: str, phone: _Phone | None) -> object:
        """Returns a key that is equal for the connections to one phone. On USB, a phone's name is its serial."""
        if phone and phone.is_emulated:  # Emulators that were started from one snapshot have the same boot id.
            port = _LOOPBACK_NAME.fullmatch(name)
            return f"emulator-{int(port[1]) - 1}" if port else name
        return self._hardware_id(phone) or ((phone.serial, phone.boot_id) if phone and phone.boot_id else name)

    def _pairs(self, connection: _Connection) -> Pairs:
        pairs = [(KIND, ANDROID), *(connection.phone.pairs if connection.phone else ())]
        if hardware_id := self._hardware_id(connection.phone):
            pairs.append((HARDWARE_ID, hardware_id))
        if connection.fault != "":
            pairs.append((dialect.OUT_OF_SERVICE, connection.fault or "it has not answered since it came back"))
        return pairs


def _describe(values: dict[str, str]) -> _Phone:
    """One phone's odd answer must not make the whole probe fail, so its texts are cut to what a server takes."""
    pairs = [(key, slug(values[name])[:VALUE_CHARS_MAX]) for name, key in _PROPERTIES.items() if values.get(name)]
    pairs += [("abi", clip(abi)) for abi in values.get("ro.product.cpu.abilist", "").split(",")[:16] if abi]
    serial = clip(values.get("ro.serialno") or values.get("ro.boot.serialno", ""), NAME_CHARS_MAX)[:NAME_CHARS_MAX]
    is_qemu = "1" in (values.get("ro.kernel.qemu"), values.get("ro.boot.qemu"))
    return _Phone(pairs, serial, values.get("boot_id", ""), is_qemu or values.get("ro.hardware") in _EMULATED_HARDWARE)

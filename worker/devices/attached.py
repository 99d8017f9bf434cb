"""Tracks which devices are attached and which are out of service, and lends them to leases."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ...common.errors import BadRequest, SetupError
from ...common.limits import DEVICES_PER_BOT_MAX, PROPERTIES_PER_BOT_MAX
from ...common.text import clip
from ...protos import dialect
from ..session.held_lease import HeldLease
from ..settings import Settings
from ..system.hooks import HookFailed, run_hook
from .adb_probe import AdbProbe
from .locks import DeviceLocks
from .nvidia_probe import NvidiaProbe
from .probes import ANDROID, HARDWARE_ID, KIND, NODE, NVIDIA, CommandProbe, Probe, PropertiesByHandle, add_device

log = logging.getLogger(__name__)

_NVIDIA_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
# This many of the bot's allowed properties are kept for its configs.
_RESERVED_PROPERTIES = 8


class DeviceLoan(NamedTuple):
    """What an action needs to use its devices."""

    env: dict[str, str]
    nodes: list[str]
    needs_adb: bool
    locks: list[int]


class _Fault(NamedTuple):
    reason: str
    command: str
    label: str
    since: float


def variable_name(prefix: str, name: str) -> str:
    return prefix + name.upper().replace("-", "_")


def probe_for(command: str, timeout: float) -> Probe:
    """Returns the probe for a `--device-probe` value."""
    if command == "adb":
        return AdbProbe(timeout)
    return NvidiaProbe(timeout) if command == "nvidia-smi" else CommandProbe(command, timeout)


class AttachedDevices:
    """It is thread-safe. `on_change` is called whenever `reported` may have a new answer."""

    def __init__(self, settings: Settings, host_properties: int, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self._properties_max = PROPERTIES_PER_BOT_MAX - host_properties - _RESERVED_PROPERTIES
        self._probes = {command: probe_for(command, settings.hook_timeout) for command in settings.device_probes}
        self._locks = DeviceLocks(settings.work_dir)
        self._merging = threading.Lock()
        self._complaints: dict[str, str] = {}
        self._by_source: dict[str, PropertiesByHandle] = {"": {}}
        for handle, pairs in settings.devices:
            add_device(self._by_source[""], handle, pairs)
        self._lock = threading.Lock()
        self._present = self._merged(self._by_source)
        self._faults: dict[str, _Fault] = {}  # The keys are from `_identity`.
        self._borrowers: dict[str, HeldLease] = {}
        self._away_since: dict[str, float] = {}
        for command in self._probes:
            self.probe(command)
        if self._complaints:
            raise SetupError(next(iter(self._complaints.values())))

    def reported(self) -> PropertiesByHandle:
        with self._lock:
            return {
                handle: [*pairs, (dialect.OUT_OF_SERVICE, fault.reason)]
                if (fault := self._faults.get(self._identity(handle)))
                else pairs
                for handle, pairs in self._present.items()
            }

    def _identity(self, handle: str) -> str:
        """Returns a name that a device keeps when its handle changes, if it has one."""
        return dict(self._present.get(handle, ())).get(HARDWARE_ID, handle)

    def _merged(self, by_source: Mapping[str, PropertiesByHandle]) -> PropertiesByHandle:
        """Combines the devices of all sources. A handle that two sources list gets the properties of both."""
        merged: PropertiesByHandle = {}
        for found in by_source.values():
            for handle, pairs in found.items():
                merged[handle] = list(dict.fromkeys([*merged.get(handle, ()), *pairs]))
        if len(merged) > DEVICES_PER_BOT_MAX:
            raise BadRequest(f"there are {len(merged):,} devices; the limit is {DEVICES_PER_BOT_MAX}")
        if sum(len(pairs) + 1 for pairs in merged.values()) > self._properties_max:
            raise BadRequest(f"the bot and its devices have more than {PROPERTIES_PER_BOT_MAX:,} properties")
        return merged

    def probe(self, command: str, about: Collection[str] = ()) -> None:
        """Runs one probe. If it fails, its devices stay as they were, since they may well still be there."""
        probe = self._probes[command]
        try:
            probe.refresh(about)
            with self._merging:
                by_source = self._by_source | {command: probe.devices(self._borrowers)}
                self._merged(by_source)
                self._by_source = by_source
            self._complaints.pop(command, None)
        except (HookFailed, BadRequest) as error:
            complaint = f"the device probe '{clip(command)}' failed: {error}"
            if command in self._by_source and self._complaints.get(command) != complaint:
                log.warning("%s", complaint)
            self._complaints[command] = complaint
        with self._merging:
            self._update_present(self._merged(self._by_source))

    def _update_present(self, present: PropertiesByHandle) -> None:
        """Records the probes' findings, and stops each lease whose device has been away for too long."""
        with self._lock:
            before, self._present = self._present, present
            for handle in present.keys() ^ before.keys():
                log.info("device %s %s", clip(handle), "is attached" if handle in present else "has gone")
            now = time.monotonic()
            away = [handle for handle in self._borrowers if not self._is_here(handle)]
            self._away_since = {handle: self._away_since.get(handle, now) for handle in away}
            for handle, since in self._away_since.items():
                if now - since >= self._settings.device_grace:
                    self._borrowers[handle].stop(_vanished(handle))
        if present != before:
            self._on_change()

    def _is_here(self, handle: str) -> bool:
        return handle in self._present and all(key != dialect.OUT_OF_SERVICE for key, _ in self._present[handle])

    def stop_if_device_vanished(self, lease: HeldLease) -> None:
        """Call this after a command has failed. If one of its devices has just gone, the job is retried."""
        if lease.devices and self._probes:
            handles = set(lease.devices.values())
            for command in self._probes:
                if handles & self._by_source[command].keys() or handles - self._present.keys():
                    self.probe(command, handles)
            with self._lock:
                for handle in lease.devices.values():
                    if not self._is_here(handle):
                        lease.stop(_vanished(handle))

    @contextlib.contextmanager
    def lend(self, lease: HeldLease) -> Iterator[DeviceLoan]:
        """Locks the lease's devices and runs the lease commands. If a device is unfit, the lease is stopped."""
        if not lease.devices:
            yield self._loan({}, [])
            return
        with contextlib.ExitStack() as stack:
            identities = {handle: self._identity(handle) for handle in lease.devices.values()}
            locks = self._hold(stack, identities, lease)
            self._check_fit(lease)
            for label, handle in lease.devices.items():
                device = label, handle, identities[handle]
                if self._run_lease_command(self._settings.before_lease, "before-lease", *device):
                    stack.callback(self._run_lease_command, self._settings.after_lease, "after-lease", *device)
                self._check_fit(lease)
            stack.callback(self._forget_borrower, lease)
            with self._lock:
                self._borrowers |= dict.fromkeys(lease.devices.values(), lease)
            yield self._loan(lease.devices, locks)

    def _hold(self, stack: contextlib.ExitStack, identities: Mapping[str, str], waiter: HeldLease | None) -> list[int]:
        """Locks both names of each device. Every bot locks in the same order, so that no two wait for each other."""
        names = sorted({*identities, *identities.values()})
        return [stack.enter_context(self._locks.hold(name, waiter)) for name in names]

    def _forget_borrower(self, lease: HeldLease) -> None:
        with self._lock:
            for handle in lease.devices.values():
                self._borrowers.pop(handle, None)
                self._away_since.pop(handle, None)

    def _check_fit(self, lease: HeldLease) -> None:
        with self._lock:
            for handle in lease.devices.values():
                if fault := self._faults.get(self._identity(handle)):
                    lease.stop(f"device {clip(handle)} is out of service: {fault.reason}")
                elif not self._is_here(handle):
                    lease.stop(_vanished(handle))
        lease.check()

    def _loan(self, handles: Mapping[str, str], locks: list[int]) -> DeviceLoan:
        present = self._present
        env = {variable_name("MATCHYARD_DEVICE_", label): handle for label, handle in handles.items()}
        lent = {handles[label]: present.get(handles[label], ()) for label in sorted(handles)}
        phones = [handle for handle, pairs in lent.items() if (KIND, ANDROID) in pairs]
        gpus = [handle for handle, pairs in lent.items() if (KIND, NVIDIA) in pairs]
        if phones:
            env["ANDROID_SERIAL"] = phones[0]
            env |= {name: os.environ[name] for name in ("ANDROID_ADB_SERVER_PORT",) if name in os.environ}
        # The variable is empty for a job that leased no GPU, which keeps it off the other jobs' GPUs.
        if any((KIND, NVIDIA) in pairs for pairs in present.values()):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        nodes = [value for pairs in lent.values() for key, value in pairs if key == NODE and value.startswith("/dev/")]
        return DeviceLoan(env, [*nodes, *(_NVIDIA_NODES if gpus else ())], bool(phones), locks)

    def _run_lease_command(self, command: str, what: str, label: str, handle: str, identity: str) -> bool:
        """Runs a before-lease or after-lease command for one device, whose lock the caller holds.

        If the command fails, this takes the device out of service and returns False.
        """
        try:
            if command:
                env = self._loan({label: handle}, []).env | {"MATCHYARD_DEVICE": handle}
                run_hook(command, self._settings.hook_timeout, env | {"MATCHYARD_BOT_ID": self._settings.id})
        except HookFailed as error:
            reason = f"the {what} command {error}"
            log.warning("device %s is out of service: %s", clip(handle), reason)
            with self._lock:
                self._faults[identity] = _Fault(reason, what, label, time.monotonic())
            self._on_change()
            return False
        return True

    def recover(self) -> None:
        """Retries each lease command that failed long enough ago. If it succeeds, its device is back in service."""
        commands = {"before-lease": self._settings.before_lease, "after-lease": self._settings.after_lease}
        with self._lock:
            due = time.monotonic() - self._settings.recovery_period
            handles = {self._identity(handle): handle for handle in self._present}
            faults = {name: f for name, f in self._faults.items() if f.since <= due and name in handles}
        for identity, fault in faults.items():
            with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as stack:
                handle = handles[identity]
                self._hold(stack, {handle: identity}, None)
                if self._run_lease_command(commands[fault.command], fault.command, fault.label, handle, identity):
                    log.info("device %s is back in service", clip(handle))
                    with self._lock:
                        del self._faults[identity]
                    self._on_change()


def _vanished(handle: str) -> str:
    return f"device {clip(handle)} has vanished"

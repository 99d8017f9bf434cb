"""The bot's side of the protocol, with processes that end when the simulation says so."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from matchyard.common.errors import Code
from matchyard.protos import bots_pb2, dialect
from matchyard.scheduler.core.model import UNMEASURED, BotStatus, LeaseState, Outcome, Report
from matchyard.scheduler.engine.state.encoding import read_offer
from tests.core.rig import VOCABULARY, pairs


class Hardware(NamedTuple):
    host: str
    slots: int
    devices: tuple[tuple[str, str], ...] = ()
    holds_while_busy: bool = True
    is_current: bool = True


HARDWARE_BY_SOURCE = {}
GRACE_SECONDS = 3


@cache
def offer_of(hardware):
    def device(handle, text):
        return {"handle": handle, "properties": [{"key": key, "value": value} for key, value in pairs(text)]}

    configs = {"capacity": str(hardware.slots), "hold-while-busy": str(hardware.holds_while_busy).lower()}
    if hardware.is_current:
        configs[dialect.REVISION] = dialect.CURRENT_REVISION
    worker = bots_pb2.Worker(
        devices=[device("host", hardware.host), *(device(*attached) for attached in hardware.devices)],
        configs=[{"key": key, "value": value} for key, value in configs.items()],
    )
    offer = read_offer(worker, VOCABULARY)
    HARDWARE_BY_SOURCE[offer.source] = hardware
    return offer


class Update(NamedTuple):
    session: str
    status: BotStatus
    hardware: Hardware
    reports: tuple[Report, ...]


@dataclass
class Process:
    job_id: int
    devices: frozenset[str]
    command_starts_at: float
    is_dying: bool = False


class SimulatedBot:
    def __init__(self, name, hardware, clock):
        self.id, self.clock = name, clock
        self.asked_at = None  # When it began to ask for its id.
        self.longest_runs = {}  # The most that it has said of each lease's command.
        self.hardware = self.full_hardware = hardware
        self.status = BotStatus.OK
        self.stalled_until = 0.0
        self.sent = []
        self.started = set()
        self.succeeded = set()
        self.crash()

    def crash(self):
        self.session = ""
        self.processes = {}
        self.results = {}
        # Stale updates can make the server think a device free. Then only the bot's own locks keep it safe.
        self.has_misled = False

    def next_update(self):
        running = []
        for lease_id, process in self.processes.items():
            seconds = max(self.clock() - process.command_starts_at, 0) if self.hardware.is_current else 0
            self.longest_runs[lease_id] = seconds
            running.append(Report(lease_id, LeaseState.ACTIVE, running_seconds=seconds, grace_seconds=GRACE_SECONDS))
        self.sent.append(Update(self.session, self.status, self.hardware, (*self.results.values(), *running)))
        return self.sent[-1]

    def hear(self, leases):
        wanted = {lease.id for lease in leases if lease.state != LeaseState.CANCELLED}
        self.results = {lease_id: report for lease_id, report in self.results.items() if lease_id in wanted}
        for lease_id, process in self.processes.items():
            process.is_dying = process.is_dying or lease_id not in wanted
        for lease in leases:
            if lease.id in self.processes or lease.id in self.results:
                continue
            if lease.state == LeaseState.CANCELLED:
                self.results[lease.id] = Report(lease.id, LeaseState.CANCELLED)
            else:
                self._start(lease)

    def _start(self, lease):
        devices = frozenset(device.properties[0].value for device in lease.requirements.devices)
        [job_id] = (int(config.value) for config in lease.requirements.configs if config.key == dialect.JOB_ID)
        assert lease.id not in self.started, "a lease ran twice"
        if not self.has_misled:
            assert all(devices.isdisjoint(other.devices) for other in self.processes.values()), (
                "a device is still in use"
            )
            assert len(self.processes) < self.full_hardware.slots, "a slot is still in use"
        self.started.add(lease.id)
        fetching_seconds = 25 if job_id % 3 == 0 else 0
        self.processes[lease.id] = Process(job_id, devices, self.clock() + fetching_seconds)

    def end_process(self, lease_id, code=Code.OK, exit_code=0, handed_back=False, usage=UNMEASURED):
        process = self.processes.pop(lease_id)
        if process.is_dying:
            self.results[lease_id] = Report(lease_id, LeaseState.CANCELLED, usage=usage)
            return
        if not process.devices <= dict(self.hardware.devices).keys():
            code = Code.UNAVAILABLE
        if code == Code.OK and not exit_code:
            self.succeeded.add(lease_id)
        outcome = Outcome(code, "mishap") if code else Outcome(exit_code=exit_code)
        self.results[lease_id] = Report(lease_id, LeaseState.COMPLETED, outcome, handed_back, usage=usage)

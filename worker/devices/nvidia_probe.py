"""Finds NVIDIA GPUs through nvidia-smi. A GPU that is broken goes out of service, and leaves the others at work."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...protos import dialect
from ..settings import Pairs
from ..system.hooks import HookExited, HookFailed, run_hook
from .probes import HARDWARE_ID, KIND, NODE, NVIDIA, PropertiesByHandle, SimpleProbe, add_device, slug

DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")
# The temperature is asked for only because a GPU that needs a reset may still answer the rest.
# The name comes last, since it may have commas.
_FIELDS = (
    *("uuid", "index", "pci.bus_id", "memory.total", "driver_version"),
    *("compute_cap", "mig.mode.current", "temperature.gpu", "name"),
)
_NEWER_FIELDS = ("compute_cap", "mig.mode.current")
# nvidia-smi exits with these when it finds no GPU, when one has fallen off the bus, and on an unknown error with one.
_LOST_GPU_CODES = (6, 15, 255)
_BROKEN = re.compile(r"GPU requires reset|GPU is lost", re.IGNORECASE)

_Row = dict[str, str]


class NvidiaProbe(SimpleProbe):
    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self._fields = list(_FIELDS)
        self._known: dict[str, tuple[str, Pairs]] = {}  # Each GPU's UUID and last good properties, by its bus.

    def find(self) -> PropertiesByHandle:
        try:
            answers: dict[str, _Row | str] = dict(self._query_all())
        except HookExited as error:
            if error.exit_code not in _LOST_GPU_CODES:
                raise
            answers = self._query_each(error)
        found: PropertiesByHandle = {}
        for bus, answer in answers.items():
            fault = answer if isinstance(answer, str) else _fault(answer)
            if isinstance(answer, dict) and answer["uuid"].startswith("GPU-"):
                if not (fault and self._known.get(bus, ("",))[0] == answer["uuid"]):
                    self._known[bus] = answer["uuid"], _properties(bus, answer)
            elif not fault:
                continue
            if bus in self._known:
                uuid, pairs = self._known[bus]
                add_device(found, uuid, [*pairs, (dialect.OUT_OF_SERVICE, fault)] if fault else pairs)
        self._known = {bus: gpu for bus, gpu in self._known.items() if gpu[0] in found}
        return found

    def _query_all(self) -> dict[str, _Row]:
        """An old driver refuses the whole query for one field that it lacks, and names that field."""
        while True:
            try:
                return self._query()
            except HookExited as error:
                unknown = [name for name in _NEWER_FIELDS if name in self._fields and f'"{name}"' in error.output]
                if not unknown:
                    raise
                self._fields.remove(unknown[0])

    def _query_each(self, failure: HookExited) -> dict[str, _Row | str]:
        """Some drivers list no GPU at all once one is lost. Returns each GPU's row, or why it has none."""
        rows = self._rows(failure.output)
        buses = sorted({*self._known, *(path.name for path in DRIVER_GPUS.glob("*"))} - rows.keys())
        if not (rows or buses):
            raise failure

        def ask(bus: str) -> _Row | str:
            try:
                return self._query(f"--id={bus}").get(bus) or f"nvidia-smi {failure}"
            except HookFailed as error:
                return f"nvidia-smi {error}"

        with ThreadPoolExecutor(len(buses) or 1, "nvidia-smi") as threads:
            return {**rows, **dict(zip(buses, threads.map(ask, buses), strict=True))}

    def _query(self, *flags: str) -> dict[str, _Row]:
        command = ["nvidia-smi", f"--query-gpu={','.join(self._fields)}", "--format=csv,noheader,nounits", *flags]
        return self._rows(run_hook(command, self._timeout))

    def _rows(self, output: str) -> dict[str, _Row]:
        """The keys are the GPUs' buses, as the driver's folders spell them."""
        rows, buses = {}, {uuid: bus for bus, (uuid, _) in self._known.items()}
        for line in output.splitlines():
            values = [value.strip() for value in line.split(",", len(self._fields) - 1)]
            if len(values) == len(self._fields):
                row = dict(zip(self._fields, values, strict=True))
                bus = row["pci.bus_id"].lower()[-12:]
                rows[bus if ":" in bus else buses.get(row["uuid"], row["uuid"])] = row
        return rows


def _fault(row: _Row) -> str:
    if broken := _BROKEN.search(" ".join(row.values())):
        return f"nvidia-smi says: {broken[0]}"
    if row.get("mig.mode.current") == "Enabled":
        return "it is in MIG mode, in which it cannot be lent as a whole"
    return ""


def _properties(bus: str, row: _Row) -> Pairs:
    model = slug(row["name"]).removeprefix("nvidia-").removeprefix("tesla-").removeprefix("geforce-")
    pairs = [(KIND, NVIDIA), ("model", model), (NODE, f"/dev/nvidia{_minor(bus) or row['index']}")]
    # The family is listed too, so that model=a100 finds an a100-sxm4-80gb.
    pairs += [("model", family[0])] if (family := re.match(r"[a-z]+[0-9]+[a-z]?(?=-)", model)) else []
    figures = {
        "memory": f"{row['memory.total']}MiB",
        "driver": row["driver_version"],
        "compute": row.get("compute_cap"),
    }
    pairs += [(key, value) for key, value in figures.items() if value and value[0].isdigit()]
    return [*pairs, (HARDWARE_ID, row["uuid"])]


def _minor(bus: str) -> str:
    """Returns the number in the name of a GPU's device file, which may differ from its index."""
    with contextlib.suppress(OSError):
        if match := re.search(r"Device Minor:\s*([0-9]+)", (DRIVER_GPUS / bus / "information").read_text()):
            return match[1]
    return ""

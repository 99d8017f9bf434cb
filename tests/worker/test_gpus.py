"""GPUs, as a script that stands in for nvidia-smi reports them."""

import json
import os
import sys

import pytest

from matchyard.protos import dialect
from matchyard.worker.devices import nvidia_probe
from matchyard.worker.devices.nvidia_probe import NvidiaProbe
from matchyard.worker.system.hooks import HookFailed

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
state = json.load(open(sys.argv[0] + ".json"))
flags = dict(word.split("=", 1) for word in sys.argv[1:])
fields = flags["--query-gpu"].split(",")
if state.get("exit"):
    sys.exit(state["exit"])
for field in set(fields) & set(state.get("lacks", ())):
    print(f'Field "{field}" is not a valid field to query.')
    sys.exit(2)
gpus = [gpu for gpu in state["gpus"] if gpu["pci.bus_id"].lower().endswith(flags.get("--id", ""))]
lost = [gpu for gpu in gpus if gpu.get("lost")]
for gpu in gpus:
    if gpu in lost:
        print(f"Unable to determine the device handle for GPU {gpu['pci.bus_id']}: GPU is lost.")
    elif not (lost and state.get("stops_at_a_loss")):
        print(", ".join(gpu.get(field, "[N/A]") for field in fields))
sys.exit(15 if lost else 0)
"""


class Smi:
    def __init__(self, folder):
        self._path = folder / "nvidia-smi"
        self._path.write_text(f"#!{sys.executable} -IS\n{SCRIPT}")
        self._path.chmod(0o755)
        self.say()

    def say(self, second=(), **state):
        both = {"driver_version": "550.54.15", "compute_cap": "8.0", "temperature.gpu": "40"}
        a100 = {"uuid": "GPU-aa", "index": "0", "pci.bus_id": "00000000:07:00.0", "name": "NVIDIA A100-SXM4-80GB"}
        t4 = {"uuid": "GPU-bb", "index": "1", "pci.bus_id": "00000000:0F:00.0", "name": "Tesla T4"}
        gpus = [both | a100 | {"memory.total": "81920"}, both | t4 | dict(second)]
        self._path.with_suffix(".json").write_text(json.dumps({"gpus": gpus, **state}))


@pytest.fixture
def smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(nvidia_probe, "DRIVER_GPUS", tmp_path / "gpus")
    return Smi(tmp_path)


def faults(probe):
    return {handle: dict(pairs).get(dialect.OUT_OF_SERVICE, "") for handle, pairs in probe.find().items()}


def test_a_job_sees_only_its_own_gpus(yard, smi):
    yard.start_bot("--device-probe", "nvidia-smi", "--device", "GPU-aa", "rack=3", env={"PATH": os.environ["PATH"]})
    found = {device.handle: device for device in yard.client.fleet.get(yard.bot.id).devices}
    assert (found["GPU-aa"].properties["rack"], found["GPU-aa"].hardware_id) == (("3",), "GPU-aa")
    assert "memory" not in found["GPU-bb"].properties
    show = "echo $MATCHYARD_DEVICE_BIG_GPU ${CUDA_VISIBLE_DEVICES-unset}"
    gpus = [("device:big-gpu:model", "a100"), ("device:big-gpu:memory", ">=80GiB"), ("device:small:model", "t4")]
    assert yard.run(show, needs=gpus).ok().stdout == "GPU-aa GPU-aa,GPU-bb\n"
    assert yard.run(show).ok().stdout == "\n"


RESET = "[GPU requires reset]"


@pytest.mark.parametrize(
    ("second", "state", "reason"),
    [
        ({"lost": True}, {}, "exited with 15: Unable to determine the device handle"),
        ({"lost": True}, {"stops_at_a_loss": True}, "exited with 15"),
        ({"temperature.gpu": RESET}, {}, "GPU requires reset"),
        (dict.fromkeys(["uuid", "name", "memory.total"], RESET), {}, "GPU requires reset"),
        (dict.fromkeys(["pci.bus_id", "name"], RESET), {}, "GPU requires reset"),
        ({"mig.mode.current": "Enabled"}, {}, "MIG mode"),
    ],
)
def test_a_broken_gpu_alone_goes_out_of_service_until_it_works(smi, second, state, reason):
    probe = NvidiaProbe(20)
    before = probe.find()
    smi.say(second, **state)
    for _ in range(2):
        found = probe.find()
        assert found["GPU-aa"] == before["GPU-aa"] and found["GPU-bb"][:-1] == before["GPU-bb"]
        assert reason in dict(found["GPU-bb"])[dialect.OUT_OF_SERVICE]
    smi.say()
    assert probe.find() == before


def test_a_bot_starts_with_the_gpus_that_are_left(smi, tmp_path):
    for bus in ("0000:07:00.0", "0000:0f:00.0"):
        (tmp_path / "gpus" / bus).mkdir(parents=True)
    smi.say({"lost": True}, stops_at_a_loss=True)
    assert faults(NvidiaProbe(20)) == {"GPU-aa": ""}


def test_an_old_driver_lacks_only_the_newer_fields(smi):
    smi.say(lacks=["compute_cap", "mig.mode.current"])
    found = dict(NvidiaProbe(20).find()["GPU-aa"])
    assert found["memory"] == "81920MiB" and "compute" not in found


@pytest.mark.parametrize("code", [9, 15])
def test_a_failure_that_names_no_gpu_fails_the_probe(smi, code):
    smi.say(exit=code)
    with pytest.raises(HookFailed, match=f"exited with {code}"):
        NvidiaProbe(20).find()

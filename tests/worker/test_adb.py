"""Phones, as Debian's real adb reports pretend ones."""

import contextlib
import os
import shutil
import threading

import psutil
import pytest

from matchyard.client import Command
from matchyard.protos import dialect
from matchyard.worker.devices.adb_probe import AdbProbe
from matchyard.worker.devices.probes import HARDWARE_ID
from tests.clients import tools
from tests.harness import program, wait_until
from tests.worker.pretend_phone import AdbServer, Phone
from tests.worker.rig import need_bwrap

pytestmark = pytest.mark.slow

PHONE = [("device:phone:model", "pixel-8")]
DDMLIB = """
import com.android.ddmlib.*;

public class Ask {
    public static void main(String[] arguments) throws Exception {
        AndroidDebugBridge.init(false);
        AndroidDebugBridge bridge = AndroidDebugBridge.createBridge();
        while (bridge.getDevices().length == 0) Thread.sleep(20);
        CollectingOutputReceiver output = new CollectingOutputReceiver();
        bridge.getDevices()[0].executeShellCommand("getprop ro.serialno", output);
        System.out.print(output.getOutput());
        System.exit(0);
    }
}
"""


@pytest.fixture
def adb(tmp_path, monkeypatch):
    """Name it before `yard`, so that it outlives the bots. A probe would otherwise start another server."""
    with contextlib.closing(AdbServer(tmp_path)) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("ADB_SERVER_SOCKET", raising=False)
        yield server


def look(probe, leased=()):
    probe.refresh()
    return {handle: dict(pairs) for handle, pairs in probe.devices(leased).items()}


def devices(yard, bot):
    return {device.handle: device for device in yard.client.fleet.get(bot.id).devices}


def test_a_phone_with_two_connections_is_one_device_and_keeps_a_leased_handle(adb):
    phone, probe = Phone("R5CT10"), AdbProbe(20)
    first, second = sorted(adb.plug(phone) for _ in range(2))
    other = adb.plug(Phone("R5CT11"))
    assert {name: one[HARDWARE_ID] for name, one in look(probe).items()} == {first: "R5CT10", other: "R5CT11"}
    assert look(probe, leased=[second]).keys() == {second, other}
    adb.unplug(first)
    assert look(probe)[second][HARDWARE_ID] == "R5CT10"


@pytest.mark.parametrize("serial", ["0123456789ABCDEF", "LOOKS0REAL", ""])
def test_cheap_phones_that_share_a_serial_stay_apart(adb, serial):
    twice, probe = Phone(serial), AdbProbe(20)
    first, _ = sorted(adb.plug(twice) for _ in range(2))
    other = adb.plug(Phone(serial))
    assert look(probe).keys() == {first, other}
    adb.unplug(other)
    assert HARDWARE_ID not in look(probe)[first]


def test_emulators_from_one_snapshot_stay_apart(adb):
    clones = [Phone("SNAPSHOT1", ro_kernel_qemu="1") for _ in range(2)]
    clones[1].boot_id = clones[0].boot_id
    names = set(map(adb.plug, clones))
    found = look(AdbProbe(20))
    assert found.keys() == names and not any(HARDWARE_ID in one for one in found.values())


def test_names_that_only_usb_and_emulators_have(tmp_path, monkeypatch):
    """No pretend phone can get these names from the real adb, so a script stands in for it."""
    (tmp_path / "adb").write_text("""#!/bin/sh
        case "$1 $2" in
        "devices ") printf '%s\\tdevice\\n' phone.test:5555 ZY22 emulator-5554 localhost:5555 TWIN TWIN wifi.test:5555
            printf '%s\\tunauthorized\\n' NEW1 ZY33; exit ;;
        *ZY22 | *phone.test*) echo '[ro.serialno]: [ZY22]' ;;
        *wifi.test*) echo '[ro.serialno]: [ZY33]' ;;
        *) echo '[ro.boot.qemu]: [1]' ;;
        esac
        printf '[sys.boot_completed]: [1]\\r\\n'""")
    (tmp_path / "adb").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert {name: one.get(dialect.OUT_OF_SERVICE) for name, one in look(AdbProbe(20)).items()} == {
        "ZY22": None,
        "emulator-5554": None,
        "wifi.test:5555": None,
        "NEW1": "adb says unauthorized",
        "TWIN": "adb says 2 phones have this name, so it can reach none of them",
    }


def test_a_listed_phone_that_stops_working_is_out_of_service_until_it_works(adb):
    phone, probe = Phone("R5CT10"), AdbProbe(1.5)
    name = adb.plug(phone)
    assert dialect.OUT_OF_SERVICE not in look(probe)[name]
    phone.is_hung = True
    found = look(probe)[name]
    assert "did not end within" in found[dialect.OUT_OF_SERVICE] and found["model"] == "pixel-8"
    phone.is_hung, phone.properties["sys.boot_completed"] = False, ""
    wait_until(lambda: "not finished booting" in look(probe)[name][dialect.OUT_OF_SERVICE])
    phone.properties |= {"sys.boot_completed": "1", "ro.build.version.sdk": "35"}
    wait_until(lambda: dialect.OUT_OF_SERVICE not in look(probe)[name])
    phone.boot_id, phone.properties["ro.build.version.sdk"] = "after an update", "36"
    assert look(probe)[name]["api"] == "36"


def test_hung_phones_are_asked_at_once_and_hold_up_no_other(adb):
    hung, probe = [Phone("HUNG01"), Phone("HUNG02")], AdbProbe(20)
    names, good = list(map(adb.plug, hung)), adb.plug(Phone("R5CT10"))
    probe.refresh()
    for phone in hung:
        phone.is_hung = True
    periodic = threading.Thread(target=probe.refresh)
    periodic.start()
    wait_until(lambda: all(phone.unanswered for phone in hung), "both to be asked")
    probe.refresh(about=[good])
    assert periodic.is_alive()
    assert not any(dialect.OUT_OF_SERVICE in dict(probe.devices(())[name]) for name in names)
    for phone in hung:
        phone.close()
    periodic.join()


def test_a_phone_is_lent_to_one_job_and_its_quarantine_follows_it(adb, yard, tmp_path):
    phone, flags = Phone("R5CT10"), ["--device-probe", "adb", "--probe-period", "100ms"]
    name, spare = sorted(adb.plug(phone) for _ in range(2))
    first = yard.start_bot(*flags, "--device", "other", "model=board", env=adb.env)
    assert devices(yard, first)[name].properties["abi"] == ("arm64-v8a", "armeabi")
    ask = f"echo $ANDROID_SERIAL && {tools.adb()} shell getprop ro.serialno"
    line = f"mkdir {tmp_path}/alone && {ask} && rmdir {tmp_path}/alone"
    guard = f"test $ANDROID_ADB_SERVER_PORT = {adb.port} && "
    for wait in [yard.start(guard + line, needs=PHONE) for _ in range(2)]:
        assert wait().ok().stdout.split() == [name, "R5CT10"]

    yard.client.fleet.quarantine(first.id, "swollen", device=name)
    adb.unplug(name)
    assert wait_until(lambda: devices(yard, first).get(spare)).reason == "swollen"
    adb.unplug(spare)
    [missing] = wait_until(lambda: yard.client.fleet.get(first.id).missing_devices)
    assert (missing.handle, missing.hardware_id) == (spare, "R5CT10")
    row = next(line for line in yard.farm.cli("fleet", "devices").stdout.splitlines() if spare in line)
    assert first.id in row and "missing" in row and "last seen" in row

    with contextlib.closing(AdbServer(tmp_path)) as elsewhere:
        moved = elsewhere.plug(phone)
        second = yard.start_bot(*flags, env=elsewhere.env)
        assert (devices(yard, second)[moved].state, devices(yard, second)[moved].reason) == ("quarantined", "swollen")
        assert not yard.client.fleet.get(first.id).missing_devices
        yard.client.fleet.resume(second.id, device=moved)
        second.stop()


def test_a_job_that_its_phone_fails_runs_on_another(adb, yard, tmp_path):
    phones = {adb.plug(phone): phone for phone in (Phone("BAD001"), Phone("GOOD01"))}
    yard.start_bot("--device-probe", "adb", "--probe-period", "1h", env=adb.env)
    line = (
        f"test -e {tmp_path}/go && exit; until [ -e {tmp_path}/go ]; do touch {tmp_path}/on; sleep 0.05; done; exit 1"
    )
    job = yard.client.jobs.submit(Command(["sh", "-c", line], needs=PHONE), bots=yard.bot.id)
    wait_until((tmp_path / "on").exists)
    phones[yard.client.jobs.get(job).attempts[0].devices["phone"]].properties["sys.boot_completed"] = ""
    (tmp_path / "go").touch()
    ended = yard.client.jobs.wait(job, 30)
    assert ended.exit_code == 0 and {attempt.devices["phone"] for attempt in ended.attempts} == set(phones)


@pytest.mark.parametrize("unprivileged", [False, True])
def test_a_sandbox_has_adb_s_port_only_while_it_has_a_phone(adb, yard, unprivileged):
    need_bwrap()
    adb.plug(Phone("R5CT10"))
    bot = yard.start_bot("--sandbox", "bwrap", "--device-probe", "adb", env=adb.env, unprivileged=unprivileged)
    ask = f"exec 7<>/dev/tcp/127.0.0.1/{adb.port} && printf 000chost:devices >&7 && cat <&7"
    assert "\tdevice" in yard.run(["bash", "-c", ask], needs=PHONE).ok().stdout
    assert "refused" in yard.run(["bash", "-c", ask]).stderr
    plain = yard.run("ls /proc/self/fd; grep SigIgn /proc/self/status; env | grep -c LC_").stdout
    assert yard.run("ls /proc/self/fd; grep SigIgn /proc/self/status; env | grep -c LC_", needs=PHONE).stdout == plain
    stopped = yard.run("trap 'echo tidied; exit' TERM; sleep 99 & wait", needs=PHONE, timeout=1)
    assert stopped.stdout == "tidied\n"
    process = psutil.Process(bot.pid)
    files = process.num_fds()
    for _ in range(5):
        yard.run("true", needs=PHONE).ok()
    wait_until(lambda: process.num_fds() <= files, "the sandboxes' listeners to be closed")


@pytest.mark.parametrize(("sandbox", "network"), [("none", "on"), ("bwrap", "off"), ("bwrap", "on")])
def test_ddmlib_reaches_the_phone(adb, yard, tmp_path, sandbox, network):
    if sandbox == "bwrap":
        need_bwrap()
    adb.plug(Phone("R5CT10"))
    yard.start_bot("--sandbox", sandbox, "--device-probe", "adb", env=adb.env)
    (inputs := tmp_path / "inputs").mkdir()
    (inputs / "Ask.java").write_text(DDMLIB)
    for name in ("com.android.tools.ddms.ddmlib", "com.android.tools.common", "guava"):
        shutil.copy(tools.ddmlib_jars() / f"{name}.jar", inputs)
    line = f"test $ANDROID_ADB_SERVER_PORT = {adb.port} && {program('java')} -cp '*' Ask.java"
    command = Command(["sh", "-c", line], inputs=inputs, needs=[*PHONE, ("network", network)], timeout=60)
    job = yard.client.jobs.wait(yard.client.jobs.submit(command, bots=yard.bot.id))
    output = b"".join(chunk.data for chunk in yard.client.jobs.logs(job.id)).decode()
    assert job.exit_code == 0 and "R5CT10" in output, output

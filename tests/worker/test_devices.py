"""Attached devices: finding them, lending them, and losing them."""

import json
import os
import socket
import threading

import pytest

from matchyard.client import Command
from matchyard.common.errors import BadRequest
from matchyard.worker.devices.probes import CommandProbe, parse_devices
from tests.harness import lacking, wait_until
from tests.worker.rig import need_bwrap, sleepers, unique_sleep

PHONE = [("device:phone:model", "pixel-8")]


class Shelf:
    """A file of devices, for `cat` to be the probe of."""

    def __init__(self, folder, *handles):
        self.path = folder / "devices.json"
        self.hold(*handles)

    def hold(self, *handles):
        self.write(json.dumps([{"handle": handle, "properties": {"model": "pixel-8"}} for handle in handles]))

    def write(self, text):
        self.path.with_suffix(".new").write_text(text)
        self.path.with_suffix(".new").replace(self.path)


def devices(yard):
    return {device.handle: device for device in yard.client.fleet.get(yard.bot.id).devices}


def submit(yard, script):
    return yard.client.jobs.submit(Command(["sh", "-c", script], needs=PHONE), bots=yard.bot.id)


def test_devices_come_and_go_and_a_job_moves(yard, tmp_path):
    shelf, seconds = Shelf(tmp_path, "A"), unique_sleep()
    bot = yard.start_bot("--device-probe", f"cat {shelf.path}", "--probe-period", "50ms")
    job = submit(yard, f"test $MATCHYARD_DEVICE_PHONE = B || sleep {seconds}")
    wait_until(lambda: sleepers(seconds))
    shelf.write("[")
    wait_until(lambda: "not JSON" in bot.log)
    assert sleepers(seconds)
    shelf.hold("B")
    ended = yard.client.jobs.wait(job, 20)
    assert (ended.exit_code, [attempt.devices["phone"] for attempt in ended.attempts]) == (0, ["A", "B"])
    assert "device A has vanished" in ended.attempts[0].cause
    assert not sleepers(seconds)


def test_a_failure_is_put_down_to_a_device_that_went_between_probes(yard, tmp_path):
    shelf = Shelf(tmp_path, "A")
    yard.start_bot("--device-probe", f"cat {shelf.path}", "--probe-period", "1h", "--device-grace", "1h")
    failed = yard.client.jobs.wait(submit(yard, "exit 7"), 20)
    assert (failed.exit_code, len(failed.attempts)) == (7, 1)
    job = submit(yard, f"test $MATCHYARD_DEVICE_PHONE = B || {{ sed -i.old s/A/B/ {shelf.path}; exit 7; }}")
    assert yard.client.jobs.wait(job, 20).exit_code == 0


def test_a_device_may_reboot_within_its_grace(yard, tmp_path):
    shelf, seconds = Shelf(tmp_path, "A"), unique_sleep()
    yard.start_bot("--device-probe", f"cat {shelf.path}", "--probe-period", "50ms", "--device-grace", "1h")
    job = submit(yard, f"sleep {seconds}; true")
    (sleeper,) = wait_until(lambda: sleepers(seconds))
    shelf.hold()
    wait_until(lambda: not devices(yard))
    shelf.hold("A")
    wait_until(lambda: devices(yard))
    sleeper.kill()
    ended = yard.client.jobs.wait(job, 20)
    assert (ended.exit_code, len(ended.attempts)) == (0, 1)


def test_lease_commands_reset_a_device_or_take_it_out_of_service(yard, tmp_path):
    def hook(name):
        return f"! cat {tmp_path}/{name}-fails 2>/dev/null && echo {name} $MATCHYARD_DEVICE >> {tmp_path}/record"

    hooks = ["--before-lease", hook("before"), "--after-lease", hook("after"), "--recovery-period", "50ms"]
    yard.start_bot("--device", "A", "model=pixel-8", *hooks)
    yard.run("true").ok()
    yard.run(f"echo job >> {tmp_path}/record", needs=PHONE).ok()
    assert (tmp_path / "record").read_text() == "before A\njob\nafter A\n"

    (tmp_path / "before-fails").write_text("no power")
    job = submit(yard, f"echo stuck > {tmp_path}/after-fails")
    wait_until(lambda: "before-lease command exited with 1: no power" in devices(yard)["A"].reason)
    (tmp_path / "before-fails").unlink()
    ended = yard.client.jobs.wait(job, 20)
    assert (ended.exit_code, [attempt.handed_back for attempt in ended.attempts]) == (0, [True, False])
    assert "after-lease command exited with 1: stuck" in devices(yard)["A"].reason


def test_two_bots_share_a_device_in_turn_and_a_stopping_bot_hands_back(yard):
    seconds = unique_sleep()
    yard.start_bot("--device", "A", "model=pixel-8")
    submit(yard, f"sleep {seconds}")
    (sleeper,) = wait_until(lambda: sleepers(seconds))
    second = yard.start_bot("--device", "A", "model=pixel-8")
    job = submit(yard, f"! kill -0 {sleeper.pid}")
    wait_until(lambda: list(second.work_dir.glob("run/*/tmp")), "the lease to be staged")
    assert second.stop() == 0
    assert [attempt.handed_back for attempt in yard.client.jobs.get(job).attempts] == [True]
    second.start()
    sleeper.kill()
    assert yard.client.jobs.wait(job, 20).exit_code == 0


def test_a_sandbox_has_only_its_leased_devices(yard):
    need_bwrap()
    if not os.path.exists("/usr/bin/python3"):
        lacking("/usr/bin/python3 is not installed")
    # Any entry that a sandbox lacks will do, since it is only listed.
    (node, *_) = [
        f"/dev/{name}" for name in ("fuse", "kmsg", "loop-control", "mqueue") if os.path.exists(f"/dev/{name}")
    ]
    with socket.create_server(("127.0.0.1", 0)) as adb:
        flags = ["--device", "A", "model=pixel-8,kind=android", "--device", "B", f"model=board,node={node}"]
        yard.start_bot("--sandbox", "bwrap", *flags, env={"ANDROID_ADB_SERVER_PORT": str(adb.getsockname()[1])})

        def answer():
            with adb.accept()[0] as connection:
                connection.sendall(connection.recv(100).upper())

        threading.Thread(target=answer, daemon=True).start()
        talk = (
            "import os, socket; s = socket.socket(socket.AF_UNIX); "
            "s.connect(os.environ['ADB_SERVER_SOCKET'].removeprefix('localfilesystem:')); "
            "s.send(b'host:version'); print(s.recv(100).decode())"
        )
        assert yard.run(["/usr/bin/python3", "-c", talk], needs=PHONE).ok().stdout == "HOST:VERSION\n"
    look = f"ls -d {node} /dev/matchyard/adb"
    assert yard.run(look).stdout == ""
    assert yard.run(look, needs=[("device:b:model", "board")]).stdout == f"{node}\n"


def test_a_probes_values_are_kept_as_written():
    text = '[{"handle": 7, "properties": {"ios": 15.10, "tags": ["a", true], "none": null, "out-of-service": false}}]'
    assert parse_devices(text) == {"7": [("ios", "15.10"), ("tags", "a"), ("tags", "true")]}


@pytest.mark.parametrize("value", ['""', '"false"', "0", "null", "[]"])
def test_a_device_with_no_reason_to_be_out_of_service_is_not(value):
    assert parse_devices(f'[{{"handle": "a", "properties": {{"out-of-service": {value}}}}}]') == {"a": []}


def test_a_probe_that_prints_another_encoding_is_refused():
    with pytest.raises(BadRequest, match="UTF-8"):
        CommandProbe(r"""printf '[{"handle": "Jos\351"}]'""", 20).refresh()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        "[" * 100_000,
        "[1]",
        '[{"handle": ""}]',
        '[{"handle": "a", "model": "x"}]',
        '[{"handle": "a"}, {"handle": "a"}]',
        '[{"handle": "a", "properties": {"k": {}}}]',
        '[{"handle": "a", "properties": {"": "v"}}]',
        '[{"handle": "a", "properties": {"k": 1, "k": 2}}]',
        '[{"handle": "\\ud800"}]',
        '[{"handle": "a", "hardware-id": ["b"]}]',
        '[{"handle": "a", "hardware-id": "' + "b" * 257 + '"}]',
    ],
    ids=lambda text: text[:50],
)
def test_a_probes_nonsense_is_refused(text):
    with pytest.raises(BadRequest):
        parse_devices(text)

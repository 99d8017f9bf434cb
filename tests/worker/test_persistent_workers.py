"""Persistent workers on real bots. `tests/clients/test_bazel_workers.py` has real Bazel and javac."""

import hashlib
import os

import psutil
import pytest

from matchyard.common.errors import Code
from matchyard.protos.worker_use import worker_note
from tests.harness import wait_until
from tests.worker.rig import Tool, Yard, busybox_image, need_bwrap, sleepers, unique_sleep
from tests.worker.scripted import SHELL_WORKER, SOURCE, ask, report_of, start, workers_of

JSON = {"arguments": ["--json"], "needs": [("persistentWorkerProtocol", "json")]}


@pytest.fixture(scope="module", params=["none", "bwrap"])
def keeper(request, shared_farm, server):
    if request.param == "bwrap":
        need_bwrap()
    yard = Yard(shared_farm)
    (secret := shared_farm.folder / "secret").write_text("hush")
    flags = ["--sandbox", request.param, "--slots", "2", "--persistent-workers", "2", "--secret", "word", secret]
    bot = yard.start_bot(*flags, unprivileged=True)
    yard.is_sandboxed, yard.secret = request.param == "bwrap", secret
    yield yard
    left = workers_of(bot)
    assert bot.stop() == 0
    assert not any(worker.is_running() for worker in left)
    assert not (bot.work_dir / "run").exists()
    yard.close()


@pytest.fixture
def key(request):
    return request.node.name


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("protocol", [{}, JSON], ids=["proto", "json"])
def test_one_worker_serves_many_actions_and_each_finds_only_its_own_inputs(keeper, key, protocol):
    code = "value = inputs, sorted(os.listdir()); open('out/copy', 'w').write(open(min(inputs)).read())"
    reports = []
    for name in ("a", "b", "c"):
        done = start(keeper, code, {name: name * 2}, key=key, output_paths=["out/copy"], **protocol)().ok()
        reports.append(report := report_of(done))
        listed, present = report["value"]
        assert done.files == {"out/copy": name.encode() * 2}
        assert present == [name, "flags", "out", "tools"]
        assert listed.keys() == {name, "flags", "tools/worker"}
        assert listed[name] == hashlib.sha256(name.encode() * 2).hexdigest()
    assert [(report["worker"], report["requests"]) for report in reports] == [
        (reports[0]["worker"], number) for number in (1, 2, 3)
    ]
    failed = start(keeper, "exit_code = 3", key=key, **protocol)()
    assert (failed.code, failed.result.exit_code, report_of(failed)["requests"]) == (Code.OK, 3, 4)
    assert worker_note(failed.result) == "it ran in a persistent worker, as request 4"
    assert {worker.status() for worker in workers_of(keeper.bot)} == {psutil.STATUS_STOPPED}


def test_a_worker_is_shared_only_by_actions_that_agree_on_everything(keeper, key):
    first = ask(keeper, key=key)["worker"]
    others = [
        {"instance": "other"},
        {"user": "bob"},
        {"tool": SOURCE + "\n"},
        {"inputs": {"lib": {"more": Tool("")}}},
        {"env": {"A": "1"}},
        {"arguments": ["--verbose"]},
        {"needs": [("network", "on")]},
    ]
    for other in others:
        report = ask(keeper, key=key, **other)
        assert report["worker"] and report["requests"] == 1, other
        assert ask(keeper, key=key)["worker"] == first
        assert len(workers_of(keeper.bot)) == 2
    assert ask(keeper, key=key, arguments=["named"], inputs={"named": "1"})["requests"] == 1
    assert ask(keeper, key=key, arguments=["named"], inputs={"named": "2"})["requests"] == 1
    keeper.secret.write_text("rotated")
    assert ask(keeper, key=key, arguments=["named"], inputs={"named": "2"})["requests"] == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.write(2, b'no luck'); os._exit(7)", "the worker exited with 7 (its stderr ends: no luck)"),
        (r"say(b'\x03abc')", "which is not a reply"),
        (r"say(b'\x02\x18\x05'); sys.stdin.read()", "answered another request"),
        (r"os.remove('out'); say(b'\0'); sys.stdin.read()", "made none of the outputs"),
        ("sys.stderr.write('x' * (65 << 20)); sys.stdin.read()", "more than 64 MiB to its stderr"),
        ("any(iter(int, 1))", "did not answer within 1.5s"),
    ],
)
def test_a_worker_that_fails_costs_a_plain_run_in_a_clean_folder(keeper, key, fault, cause):
    code = f"value = sorted(os.listdir()); open('out', 'w')\nif in_worker: open('litter', 'w'); {fault}"
    done = start(keeper, code, key=key, output_paths=["out"], timeout=3 if "within" in cause else None)().ok()
    assert report_of(done) == {"worker": False, "requests": 1, "value": ["flags", "tools"]}
    assert cause in worker_note(done.result)
    again = start(keeper, key=key)().ok()
    assert not report_of(again)["worker"] and "such a worker failed" in worker_note(again.result)


@pytest.mark.slow
def test_a_json_worker_that_was_taken_for_proto_hangs_and_costs_a_plain_run(yard):
    yard.start_bot("--persistent-workers", "1")
    done = yard.run(
        ["./worker", "@flags"],
        {"worker": Tool('#!/bin/sh\ntest "$1" = @flags || cat >/dev/null'), "flags": "x"},
        needs=[("persistentWorkerKey", "k")],
    ).ok()
    assert "neither answered nor worked for 10s" in worker_note(done.result)


def test_a_worker_that_has_served_and_dies_is_replaced(keeper, key):
    ask(keeper, key=key)
    assert not ask(keeper, "if in_worker: os._exit(1)", key=key)["worker"]
    assert ask(keeper, key=key)["worker"]
    for worker in (workers := workers_of(keeper.bot)):
        worker.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    ask(keeper, key=key)
    assert ask(keeper, key=key)["worker"]


@pytest.mark.parametrize(
    ("needs", "cause"), [(("secret", "word"), "devices or secrets"), (("persistentWorkerProtocol", "xml"), "is 'xml'")]
)
def test_some_actions_get_no_worker(keeper, key, needs, cause):
    done = start(keeper, key=key, needs=[needs])().ok()
    assert not report_of(done)["worker"] and cause in worker_note(done.result)


def test_the_timeout_holds(keeper, key):
    seconds = unique_sleep()
    done = start(keeper, f"os.system('sleep {seconds}')", key=key, timeout=0.6)()
    assert done.code == Code.DEADLINE_EXCEEDED and "did not answer" in worker_note(done.result)
    assert not sleepers(seconds)


def test_a_cancellation_kills_the_worker_and_does_not_count_against_it(keeper, key):
    seconds = unique_sleep()
    wait = start(keeper, f"os.system('sleep {seconds}')", key=key)
    wait_until(lambda: sleepers(seconds))
    [job] = keeper.farm.json("job", "list", "--state", "running")
    keeper.farm.cli("job", "cancel", job["id"])
    assert wait().code == Code.CANCELLED
    wait_until(lambda: not sleepers(seconds))
    report = ask(keeper, key=key)
    assert report["worker"] and report["requests"] == 1


def test_the_memory_cap_holds_but_what_earlier_actions_left_fails_no_action(keeper, key):
    if not keeper.is_sandboxed:
        assert ask(keeper, "b'x' * (200 << 20)", key=key, needs=[("resources:memory", "100MiB")])["worker"]
        return
    options = {"key": key, "needs": [("resources:memory", "100MiB")]}
    grow = "state[len(state)] = b'x' * ({} << 20); __import__('time').sleep({})"
    assert ask(keeper, grow.format(60, 0), **options)["worker"]
    done = start(keeper, grow.format(60, "60 * in_worker"), **options)().ok()
    assert "more than the action's 100 MiB" in worker_note(done.result)
    assert start(keeper, grow.format(200, 60), **options)().result.exit_code == 137


def test_an_output_that_a_worker_keeps_open_cannot_change_another_actions_input(keeper, key):
    size = 200_000
    code = (
        f"state['out'] = open('out', 'wb', 0); state['out'].write(b'a' * {size}); state['in'] = open('big', 'r+b', 0)"
    )
    start(keeper, code, {"big": "b" * size}, key=key, output_paths=["out"])().ok()
    ask(keeper, key=key)
    script = "until test -e go; do sleep 0.02; done; cat out big | tr -s ab"
    inputs = {"out": "a" * size, "big": "b" * size}
    spoil = "for name in ('out', 'in'): state[name].seek(0); state[name].write(b'X')"
    assert keeper.run("cat out big | tr -s ab", inputs).ok().stdout == "ab"
    wait = keeper.start(script, inputs | {"waiting": ""})
    [marker] = wait_until(lambda: list(keeper.bot.work_dir.glob("run/*/root/waiting")))
    assert ask(keeper, spoil, key=key)["requests"] == 3
    marker.with_name("go").touch()
    assert wait().ok().stdout == "ab"
    is_deleted = "value = not os.fstat(state['out'].fileno()).st_nlink"
    wait_until(lambda: ask(keeper, is_deleted, key=key)["value"], "the output to be deleted, and not cached", 10)


def test_a_worker_in_the_sandbox_is_as_isolated_as_a_command(keeper, key):
    code = f"value = os.getcwd() == '/matchyard', not os.path.exists({str(keeper.bot.work_dir / 'cache')!r})"
    assert ask(keeper, code, key=key)["value"] == [keeper.is_sandboxed] * 2


def test_an_action_runs_plainly_while_all_workers_are_busy(yard):
    yard.start_bot("--persistent-workers", "1")
    seconds = unique_sleep()
    wait = start(yard, f"os.system('sleep {seconds}')")
    [sleeper] = wait_until(lambda: sleepers(seconds))
    assert "workers were busy" in worker_note(start(yard)().ok().result)
    sleeper.kill()
    assert report_of(wait().ok())["worker"]


def test_idle_time_and_idle_memory_are_bounded(yard):
    bot = yard.start_bot("--persistent-workers", "3", "--persistent-worker-memory", "100MiB")
    hold = "state['held'] = b'x' * ({} << 20)"
    ask(yard, hold.format(60), key="a")
    ask(yard, hold.format(60), key="b")
    ask(yard, hold.format(120), key="c")
    assert len(workers_of(bot)) == 1 and ask(yard, key="b")["requests"] == 2

    bot = yard.start_bot("--persistent-workers", "1", "--persistent-worker-idle", "200ms")
    assert ask(yard)["worker"]
    wait_until(lambda: not psutil.Process(bot.pid).children() and not list(bot.work_dir.glob("run/*/root")))


@pytest.mark.parametrize("sandbox", ["none", "bwrap"])
def test_no_worker_outlives_a_killed_bot(yard, sandbox):
    need_bwrap()
    bot, seconds = yard.start_bot("--persistent-workers", "2", "--sandbox", sandbox), unique_sleep()
    ask(yard, f"os.system('setsid sleep {seconds} >/dev/null &')", key="idle")
    start(yard, f"os.system('sleep {seconds}1')", key="busy")
    wait_until(lambda: sleepers(f"{seconds}1"))
    family = psutil.Process(bot.pid).children(recursive=True)
    assert len(workers_of(bot)) >= 2
    bot.kill()
    wait_until(lambda: all(map(is_gone, family)), seconds=8)


def test_a_bot_without_the_flag_keeps_no_worker(yard):
    yard.start_bot()
    done = start(yard, **JSON)().ok()
    assert not report_of(done)["worker"] and not worker_note(done.result)


def test_each_image_has_workers_of_its_own(yard, tmp_path):
    need_bwrap()
    flags = []
    for name in ("one", "two"):
        (busybox_image(tmp_path / name, "sh", "cat") / "name").write_text(name)
        flags += ["--image", f"docker://{name}", tmp_path / name]
    yard.start_bot("--persistent-workers", "2", *flags)

    def run(image):
        needs = [("persistentWorkerKey", "k"), *JSON["needs"], ("container-image", f"docker://{image}")]
        return yard.run(["./worker", "@flags"], {"worker": Tool(SHELL_WORKER), "flags": ""}, needs=needs).ok().stderr

    assert [run(image) for image in ("one", "two", "one", "two")] == ["one 1", "two 1", "one 2", "two 2"]


def test_a_worker_is_confined_to_the_cores_of_each_action(keeper, key):
    for number in (1, 2):
        report = ask(keeper, "value = len(os.sched_getaffinity(0))", key=key, needs=[("resources:cpu", "1")])
        assert (report["value"], report["requests"]) == (1, number)
    assert ask(keeper, "value = len(os.sched_getaffinity(0))", key=key)["value"] == len(os.sched_getaffinity(0))

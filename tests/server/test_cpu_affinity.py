"""The cores of a server's threads and children. Other tests load the machine, so a file says when it is calm."""

import asyncio
import errno
import os
import re
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from matchyard.client import Client, Remote
from matchyard.common import cpu_affinity
from matchyard.common.cpu_affinity import Usage
from matchyard.common.tasks import background
from matchyard.scheduler.autoscaling.commands import Commands
from tests.cli.rig import Gate, sh, until_printed
from tests.harness import ROOT, Process, free_port, program, wait_until
from tests.server.test_recovery import planted
from tests.storage.wiring import eventually

ALLOWED = os.sched_getaffinity(0) if sys.platform == "linux" else set()
needs_cores = pytest.mark.skipif(len(ALLOWED) < 2, reason="cores are assigned only on Linux, with two cores or more")


@pytest.fixture
def calm(farm):
    flag = farm.folder / "calm"
    source = f"import os, matchyard.common.cpu_affinity as p\np.is_calm = lambda *_: os.path.exists({str(flag)!r})"
    farm.env |= planted(farm, source)
    return flag


@pytest.fixture(autouse=True)
def released_afterwards():
    yield
    cpu_affinity.release_cores()


def cores_by_thread(process):
    return {thread.id: os.sched_getaffinity(thread.id) for thread in psutil.Process(process.pid).threads()}


def has_one_core(process):
    return len(os.sched_getaffinity(process.pid)) == 1


@pytest.mark.parametrize(
    ("process_ran", "loop_ran", "loop_waited", "turns", "expected"),
    [
        pytest.param(0.65, 0.45, 0.02, 3000, True, id="one action at a time"),
        pytest.param(0.01, 0.01, 0.0, 100, False, id="idle"),
        pytest.param(0.93, 0.7, 0.07, 3000, False, id="saturated"),
        pytest.param(0.7, 0.4, 0.02, 350, False, id="batches of blobs"),
        pytest.param(0.27, 0.2, 0.2, 1500, False, id="beside a build"),
        pytest.param(0.5, 0.0, 0.0, 0, False, id="a kernel that counts nothing"),
    ],
)
def test_only_a_light_load_on_a_machine_with_room_is_calm(process_ran, loop_ran, loop_waited, turns, expected):
    before = Usage(1000, 70, 50, 30, 900)
    after = Usage(1001, 70 + process_ran, 50 + loop_ran, 30 + loop_waited, 900 + turns)
    assert cpu_affinity.is_calm(before, after) is expected


@needs_cores
def test_the_kernel_tells_how_long_and_how_often_the_loop_has_run():
    turns, earliest = cpu_affinity.read_usage().loop_turns, time.thread_time()
    time.sleep(0.001)  # The count is brought up to date when the thread sleeps.
    usage = cpu_affinity.read_usage()
    assert earliest <= usage.loop_ran <= time.thread_time()
    assert turns < usage.loop_turns < turns + 100


@needs_cores
def test_a_calm_server_gives_its_loop_and_writers_one_core_and_its_transport_the_others(farm, calm):
    server = farm.start_server("--transport", "h2corn")
    names = {thread: psutil.Process(thread).name() for thread in cores_by_thread(server)}
    [transport] = [thread for thread, name in names.items() if name.startswith("tokio")]

    def is_laid_out():
        cores = cores_by_thread(server)
        core = cores[server.pid]
        others = ALLOWED - core
        return len(core) == 1 and list(cores.values()).count(core) == 3 and cores[transport] == others

    calm.touch()
    wait_until(is_laid_out, "the cores to be assigned")
    farm.cli("job", "submit", "--", "true")
    calm.unlink()
    wait_until(lambda: all(cores == ALLOWED for cores in cores_by_thread(server).values()), "the cores to be released")


@needs_cores
def test_a_flag_turns_it_off(farm, calm):
    calm.touch()
    without, usual = farm.start_server("--no-cpu-affinity"), farm.start_server(name="usual")
    wait_until(lambda: has_one_core(usual), "the server that started later to assign its cores")
    assert all(cores == ALLOWED for cores in cores_by_thread(without).values())


@needs_cores
async def test_cores_are_assigned_from_the_second_calm_look_until_the_first_other(monkeypatch):
    loads, seen, ended = iter([0, 0.5, 0.5, None, 0.5, 0.99, 0.5, 0.5, 0.5, 0]), [], asyncio.Event()
    usage = Usage(0, 0, 0, 0, 0)

    def read_usage():
        nonlocal usage
        seen.append(False)
        if (load := next(loads, "end")) == "end":
            ended.set()
        elif load is None:
            raise OSError(errno.EMFILE, "too many open files")
        else:
            usage = Usage(
                usage.elapsed + 1, usage.process_ran + load, usage.loop_ran + load, 0, usage.loop_turns + 9999
            )
        return usage

    monkeypatch.setattr(cpu_affinity, "read_usage", read_usage)
    monkeypatch.setattr(cpu_affinity, "assign_cores", lambda _: seen.append(seen.pop() or True))
    monkeypatch.setattr(cpu_affinity, "LOOK_EVERY_SECONDS", 0)
    async with background(cpu_affinity.assign_cores_while_calm(())), asyncio.timeout(60):
        await ended.wait()
    assert [look for look, is_assigned in enumerate(seen) if is_assigned] == [2, 4, 7, 8]


@needs_cores
async def test_cores_are_released_when_the_looks_end(monkeypatch):
    monkeypatch.setattr(cpu_affinity, "is_calm", lambda *_: True)
    async with background(cpu_affinity.assign_cores_while_calm(())):
        await eventually(lambda: len(os.sched_getaffinity(0)) == 1)
    assert os.sched_getaffinity(0) == ALLOWED


@needs_cores
def test_the_loop_stays_on_its_core_and_the_witness_is_never_given_cores(monkeypatch):
    witness, given, give = cpu_affinity._witness().native_id, [], os.sched_setaffinity
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, cores: given.append(thread) or give(thread, cores))

    def stays_on(core):
        give(0, {core})
        give(0, ALLOWED)  # The kernel may move the loop from here on, so it can take several tries.
        cpu_affinity.assign_cores(())
        cores = os.sched_getaffinity(0)
        cpu_affinity.release_cores()
        return cores == {core}

    for core in (min(ALLOWED), max(ALLOWED)):
        wait_until(partial(stays_on, core), f"the loop to stay on core {core}")
    assert given and witness not in given


def test_a_server_logs_no_error_where_the_kernel_tells_no_usage(farm):
    source = "import pathlib, matchyard.common.cpu_affinity as a\na._SCHEDULER_STATISTICS = pathlib.Path('/absent')"
    server = farm.start_server(env=planted(farm, source))
    assert server.stop() == 0 and " error " not in server.log


@needs_cores
@pytest.mark.parametrize("has_descriptors", [True, False])
def test_a_thread_that_has_inherited_one_core_gets_the_others_back(has_descriptors):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    cpu_affinity.assign_cores(())
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(os.sched_getaffinity, 0).result()) == 1
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits if has_descriptors else (0, limits[1]))
            cpu_affinity.release_cores()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert pool.submit(os.sched_getaffinity, 0).result() == ALLOWED
    cpu_affinity.release_cores()
    assert all(cores == ALLOWED for cores in cores_by_thread(psutil.Process()).values())


@needs_cores
@pytest.mark.parametrize("is_loops_core", [True, False])
def test_the_cores_that_an_operator_gives_all_threads_are_kept(is_loops_core):
    def give(cores):
        subprocess.run([program("taskset"), "-apc", ",".join(map(str, cores)), str(os.getpid())], check=True)

    cpu_affinity.assign_cores(())
    try:
        give(chosen := os.sched_getaffinity(0) if is_loops_core else {min(ALLOWED - os.sched_getaffinity(0))})
        for step in (cpu_affinity.release_cores, lambda: cpu_affinity.assign_cores(()), cpu_affinity.release_cores):
            step()
            assert all(cores == chosen for cores in cores_by_thread(psutil.Process()).values())
        # A cpuset that grows widens only the threads that have never been given cores.
        os.sched_setaffinity(cpu_affinity._witness().native_id, ALLOWED)
        cpu_affinity.release_cores()
        assert os.sched_getaffinity(0) == ALLOWED
    finally:
        give(ALLOWED)


@needs_cores
def test_a_core_that_an_operator_gives_the_loop_alone_is_kept():
    cpu_affinity.assign_cores(())
    cpu_affinity.release_cores()
    try:
        os.sched_setaffinity(0, chosen := {min(ALLOWED)})
        cpu_affinity.assign_cores(())
        cpu_affinity.release_cores()
        assert os.sched_getaffinity(0) == chosen
    finally:
        os.sched_setaffinity(0, ALLOWED)


@needs_cores
def test_a_command_that_starts_a_bot_gets_every_core(tmp_path):
    script = f"import os; open({str(tmp_path / 'cores')!r}, 'w').write(str(sorted(os.sched_getaffinity(0))))"
    cpu_affinity.assign_cores(())
    assert asyncio.run(Commands().start("burst-1", [sys.executable, "-c", script])) is None
    assert (tmp_path / "cores").read_text() == str(sorted(ALLOWED))


@needs_cores
@pytest.mark.slow
def test_the_bot_of_up_gets_every_core_even_if_it_starts_late(farm, calm):
    address, gate = f"127.0.0.1:{free_port()}", Gate(farm.folder / "gate")
    arguments = ["up", "--listen", address, "--http", "off", "--sandbox", "none"]
    farm.processes.append(up := Process(arguments, farm.folder / "up.log", farm.env).start())
    wait_until(lambda: "registered" in up.log, "the local bot")
    with Client(Remote(address)) as api:
        until_printed(api, api.jobs.submit(sh(f"echo begun; {gate}")), b"begun")
    calm.touch()
    up.restart()
    wait_until(
        lambda: "waiting for the last run's bot" in up.log and has_one_core(up), "the second run to assign cores"
    )
    gate.open()
    [bot] = wait_until(psutil.Process(up.pid).children, "the second bot")
    assert os.sched_getaffinity(bot.pid) == ALLOWED


def test_each_of_the_servers_modules_that_starts_processes_releases_cores_first():
    sources = {
        path: path.read_text() for part in ("common", "storage", "scheduler") for path in (ROOT / part).rglob("*.py")
    }
    starters = [path for path, source in sources.items() if re.search(r"subprocess|posix_spawn|os\.fork", source)]
    assert starters and [path for path in starters if "release_cores()" not in sources[path]] == []

"""The cores of a server's threads and children. Other tests load the machine, so a file says when it is calm."""

import asyncio
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from matchyard.client import Client, Remote
from matchyard.common import pinning
from matchyard.common.pinning import Usage
from matchyard.scheduler.autoscaling.commands import Commands
from tests.cli.rig import Gate, sh, until_printed
from tests.harness import ROOT, Process, free_port, wait_until
from tests.server.test_recovery import planted

ALLOWED = os.sched_getaffinity(0) if sys.platform == "linux" else set()
needs_cores = pytest.mark.skipif(len(ALLOWED) < 2, reason="threads are pinned only on Linux, with two cores or more")


@pytest.fixture
def calm(farm):
    flag = farm.folder / "calm"
    source = f"import os, matchyard.common.pinning as p\np.is_calm = lambda *_: os.path.exists({str(flag)!r})"
    farm.env |= planted(farm, source)
    return flag


@pytest.fixture(autouse=True)
def unpinned_afterwards():
    yield
    pinning.unpin()


def cores_by_thread(process):
    return {thread.id: os.sched_getaffinity(thread.id) for thread in psutil.Process(process.pid).threads()}


def is_pinned(process):
    return len(os.sched_getaffinity(process.pid)) == 1


@pytest.mark.parametrize(
    ("process_ran", "loop_ran", "loop_waited", "expected"),
    [
        pytest.param(0.65, 0.45, 0.02, True, id="one action at a time"),
        pytest.param(0.01, 0.01, 0.0, False, id="idle"),
        pytest.param(0.93, 0.7, 0.07, False, id="saturated"),
        pytest.param(0.27, 0.2, 0.2, False, id="beside a build"),
        pytest.param(0.5, 0.0, 0.0, False, id="a kernel that counts nothing"),
    ],
)
def test_only_a_light_load_on_a_machine_with_room_is_calm(process_ran, loop_ran, loop_waited, expected):
    before = Usage(1000, 70, 50, 30)
    after = Usage(1001, 70 + process_ran, 50 + loop_ran, 30 + loop_waited)
    assert pinning.is_calm(before, after) is expected


@needs_cores
def test_the_kernel_tells_how_long_the_loop_has_run():
    earliest = time.thread_time()
    time.sleep(0.001)  # The count is brought up to date when the thread sleeps.
    assert earliest <= pinning.read_usage().loop_ran <= time.thread_time()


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
    wait_until(is_laid_out, "the pins")
    farm.cli("job", "submit", "--", "true")
    calm.unlink()
    wait_until(lambda: all(cores == ALLOWED for cores in cores_by_thread(server).values()), "the pins to go")


@needs_cores
def test_a_thread_that_has_inherited_the_pin_loses_it():
    pinning.pin(())
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(os.sched_getaffinity, 0).result()) == 1
        pinning.unpin()
        assert pool.submit(os.sched_getaffinity, 0).result() == ALLOWED


@needs_cores
def test_the_cores_that_an_operator_sets_are_kept():
    try:
        pinning.pin(())
        os.sched_setaffinity(0, chosen := {min(ALLOWED - os.sched_getaffinity(0))})
        pinning.unpin()
        assert os.sched_getaffinity(0) == chosen
        pinning.pin(())
        pinning.unpin()
        assert os.sched_getaffinity(0) == chosen
    finally:
        os.sched_setaffinity(0, ALLOWED)


@needs_cores
def test_a_command_that_starts_a_bot_gets_every_core(tmp_path):
    script = f"import os; open({str(tmp_path / 'cores')!r}, 'w').write(str(sorted(os.sched_getaffinity(0))))"
    pinning.pin(())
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
    wait_until(lambda: "waiting for the last run's bot" in up.log and is_pinned(up), "the second run to be pinned")
    gate.open()
    [bot] = wait_until(psutil.Process(up.pid).children, "the second bot")
    assert os.sched_getaffinity(bot.pid) == ALLOWED


def test_each_of_the_servers_modules_that_starts_processes_unpins_first():
    sources = {
        path: path.read_text() for part in ("common", "storage", "scheduler") for path in (ROOT / part).rglob("*.py")
    }
    starters = [path for path, source in sources.items() if re.search(r"subprocess|posix_spawn|os\.fork", source)]
    assert starters and [path for path in starters if "unpin()" not in sources[path]] == []

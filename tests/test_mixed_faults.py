"""A real farm under a stream of jobs with side effects, while faults of every kind overlap.

$MATCHYARD_FAULT_SEEDS says how many seeds to run; replay one as test_jobs_ride_out_mixed_faults[SEED]. A seed fixes
the jobs and the timetable of the faults, but not how the processes interleave. An odd seed takes a minute longer, since
it also freezes a bot until the server has given it up.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchyard.client import Client, Command
from matchyard.common.errors import MatchyardError
from matchyard.common.limits import MIB
from tests.cutting_proxy import CuttingProxy
from tests.harness import wait_until
from tests.small_disk import SmallDisk

SEEDS = int(os.environ.get("MATCHYARD_FAULT_SEEDS") or 1)
FAULTY_SECONDS = 18
BOTS = ("a", "b", "c")
# It stays above the longest that a living bot can be silent here, which is a swallowed connection and some freezes.
BOT_TIMEOUT = "60s"
INPUT_SIZES = (10, 10, 10, 50_000, 200_000, 700_000)


class Machine:
    """One process with a disk of its own. Each fault is a generator, which yields while the fault lasts."""

    def __init__(self, process, disk, proxies):
        self.process, self.disk, self.proxies = process, disk, proxies
        self.killed_at, self.given_up_at = [], []
        self.fills = 0

    def kill(self):
        self.killed_at.append(time.time())
        self.process.kill()
        yield
        self.revive()

    def revive(self):
        if self.process.popen.poll() is not None:
            self.process.start(**({"wait": False} if hasattr(self.process, "data_dir") else {}))

    def freeze(self):
        popen = self.process.popen
        popen.send_signal(signal.SIGSTOP)
        yield
        popen.send_signal(signal.SIGCONT)

    def freeze_until_given_up(self, client, name):
        """Its commands end meanwhile, so it wakes with results of jobs that have gone to others."""
        jobs = client.jobs
        wait_until(lambda: any(job.attempts[-1].bot == name for job in jobs.list(state="RUNNING")), "a job on it")
        self.given_up_at.append(time.time())
        frozen = self.freeze()
        next(frozen)
        yield
        wait_until(lambda: client.fleet.history(name).events[-1].kind == "lost", "it to be given up", seconds=120)
        next(frozen, None)

    def swallow(self):
        for proxy in self.proxies:
            proxy.swallow()
        yield

    def fill(self):
        self.fills += 1
        self.disk.fill()
        yield
        self.fills -= 1
        if not self.fills:
            self.disk.free()
            if self.killed_at:
                self.revive()  # It may have refused to start on the full disk.


def timetable(chance, server, bots):
    """Each fault hits the server and some bot at least once. Only the server's swallow takes every connection."""
    faults = [(machine, kind) for kind in ("kill", "freeze", "fill") for machine in (server, *chance.sample(bots, 2))]
    faults += [(server, chance.choice(["kill", "freeze", "fill"])), (chance.choice(bots), "swallow")]
    steps = []
    for machine, kind in faults:
        fault, start = getattr(machine, kind)(), chance.uniform(1, FAULTY_SECONDS - 4)
        seconds = chance.uniform(0.1, 1) if kind == "kill" else chance.uniform(1, 4)
        name = f"{kind} {machine.process.log_path.stem}"
        steps += [(start, name, fault), (start + seconds, f"end of {name}", fault)]
    steps.append((FAULTY_SECONDS - chance.uniform(2, 6), "swallow server", server.swallow()))
    return sorted(steps, key=lambda step: step[0])


def submit_until(done, client, folder, chance):
    """Returns the number and the input of each job that was acknowledged, by its id."""
    acknowledged = {}
    for number in itertools.count():
        if done.wait(0.05):
            break
        (inputs := folder / "inputs" / str(number)).mkdir(parents=True)
        (inputs / "in").write_bytes(data := chance.randbytes(chance.choice(INPUT_SIZES)))
        # A command that itself gives up on a full disk is run again, so this one waits for room.
        script = (
            f"echo $MATCHYARD_BOT_ID $(date +%s.%N) >> {folder}/runs/{number}; sleep {chance.choice([0, 0.1, 0.5, 2])};"
            f"echo job {number}; until cat in in > out; do sleep 0.1; done 2> /dev/null"
        )
        with contextlib.suppress(MatchyardError):
            job_id = client.jobs.submit(Command(["sh", "-c", script], inputs=inputs, outputs=["out"]), max_attempts=5)
            assert job_id not in acknowledged
            acknowledged[job_id] = number, data
    return acknowledged


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_jobs_ride_out_mixed_faults(farm, seed):
    chance, done = random.Random(seed), threading.Event()
    (farm.folder / "runs").mkdir()
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(SmallDisk(farm.folder / "server", 256 * MIB))
        server, bots = Machine(farm.start_server("--bot-timeout", BOT_TIMEOUT), disk, []), {}
        for name in BOTS:
            disk = stack.enter_context(SmallDisk(farm.folder / f"bot-{name}", 64 * MIB))
            server.proxies.append(proxy := stack.enter_context(CuttingProxy(farm.address)))
            bot = farm.start_bot(name, "--remote", proxy.address, "--slots", "4", "--max-storage", "16MiB")
            bots[name] = Machine(bot, disk, [proxy])
        client, pool = stack.enter_context(Client(farm.address)), stack.enter_context(ThreadPoolExecutor())
        stack.callback(done.set)
        stream = pool.submit(submit_until, done, client, farm.folder, random.Random(seed))

        started = time.monotonic()
        for at, name, fault in timetable(chance, server, list(bots.values())):
            time.sleep(max(started + at - time.monotonic(), 0))
            print(time.strftime("%H:%M:%S"), name)
            next(fault, None)
        if seed % 2:
            name = chance.choice(BOTS)
            next(long_freeze := bots[name].freeze_until_given_up(client, name))
        done.set()
        acknowledged = stream.result()
        if seed % 2:
            next(long_freeze, None)

        assert len(acknowledged) > 10
        unexplained = defaultdict(list)
        for job in client.jobs.wait_many(acknowledged, 120):
            number, data = acknowledged[job.id]
            assert job.state.name == "COMPLETED", job
            assert client.jobs.output(job.id) == (b"job %d\n" % number, b"")
            [output] = client.jobs.download(job.id, farm.folder / "outputs" / str(number))
            assert output.read_bytes() == 2 * data
            runs = [line.split() for line in (farm.folder / "runs" / str(number)).read_text().splitlines()]
            for (bot, at), (_, again_at) in itertools.pairwise(runs):
                # A command that was being launched at the kill may note its run a moment after it.
                gone_at = bots[bot].killed_at + bots[bot].given_up_at
                if not any(float(at) - 1 < moment < float(again_at) for moment in gone_at):
                    unexplained[job.id].append(job.attempts)
        assert not unexplained, "these jobs ran again, although their bot was there"
        assert [machine.process.popen.poll() for machine in (server, *bots.values())] == [None] * 4
        print(f"{len(acknowledged)} jobs came through")

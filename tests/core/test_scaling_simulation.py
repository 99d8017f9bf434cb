"""Seeded clouds whose commands fail, dawdle and lie, under the real engine, which is killed now and then."""

import asyncio
import os
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from matchyard.protos import jobs_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.core.duplicate_bot_ids import Claim
from matchyard.scheduler.core.model import Policy, State
from matchyard.scheduler.core.scaling.entries import Failure, OnDemand
from matchyard.storage.digests import Digest
from tests.core.rig import pairs
from tests.core.simulated_bot import Hardware, SimulatedBot, offer_of
from tests.core.simulated_server import SimulatedServer

SEEDS = int(os.environ.get("MATCHYARD_SEEDS") or 200) // 10
ROUGH_SECONDS, BOTS_MAX = 400, 3
HARDWARE = {"plain": Hardware("resources:cpu=4", 3), "gpu": Hardware("resources:cpu=2 gpu=a100", 2)}
NEEDS = ["", "resources:cpu=1", "resources:cpu=3", "gpu=a100"]


class Cloud:
    """Runs the commands, and checks what must hold whenever one is run."""

    def __init__(self, seed):
        self.random, self.is_rough, self.seen = random.Random(seed), True, Counter()
        self.machines, self.endings, self.submitted = {}, {}, 0
        rules = SimpleNamespace(
            note_jobs=list, note_endings=lambda jobs: self.endings.update({job.id: job for job in jobs})
        )
        entries = {
            name: OnDemand("", offer_of(hardware), ("up",), ("down",), 0, BOTS_MAX, 10, 30)
            for name, hardware in HARDWARE.items()
        }
        self.faults = []
        self.server = SimulatedServer(Policy(bot_timeout=10), rules, lambda _: None, entries, self)

    def mishap(self, name, probability):
        happens = self.is_rough and self.random.random() < probability
        self.seen[name] += happens
        return happens

    async def start(self, bot_id, arguments):
        entry, _, number = bot_id.rpartition("-")
        if bot_id in self.machines or int(number) > BOTS_MAX:
            self.faults.append(f"{bot_id} was started twice, or past the maximum")
        await asyncio.sleep(self.random.choice([0, 2]))
        if self.mishap("refused start", 0.15):
            return Failure("no quota")
        machine = self.machines[bot_id] = SimulatedBot(bot_id, HARDWARE[entry], lambda: self.server.now)
        machine.stalled_until = self.server.now + (
            1000 if self.mishap("hung boot", 0.1) else self.random.uniform(0, 31)
        )
        await asyncio.sleep(self.random.choice([0, 2]))
        return Failure("timed out") if self.mishap("failure after the launch", 0.15) else None

    async def stop(self, bot_id, arguments):
        await asyncio.sleep(self.random.choice([0, 3]))
        if self.mishap("refused stop", 0.2):
            return Failure("try later")
        machine = self.machines.get(bot_id)
        # Only a bot that has connected can show the server that its stop did nothing.
        if machine and not (machine.session and self.mishap("stop that did nothing", 0.1)):
            if machine.processes or machine.results:
                self.faults.append(f"{bot_id} was stopped while busy")
            del self.machines[bot_id]
            self.seen["stopped"] += 1
        return None

    def submit(self):
        platform = {"properties": [{"name": key, "value": value} for key, value in pairs(self.random.choice(NEEDS))]}
        action = re_pb.Action(platform=platform, do_not_cache=True, input_root_digest=Digest.of(b"").to_proto())
        spec = jobs_pb2.JobSpec(action_digest=self.server.actions.add(action).to_proto())
        self.submitted += len(self.server.submit([spec] * self.random.choice([1, 1, 8]), "ann"))

    def second(self):
        server = self.server
        if self.mishap("jobs", 0.03):
            self.submit()
        for bot in list(self.machines.values()):
            if bot.stalled_until > server.now:
                continue
            for lease_id in [one for one in bot.processes if self.random.random() < 0.15]:
                bot.end_process(lease_id)
            if not bot.session:
                assert server.claim(bot, server.now, bot) == Claim.GRANTED
            assert server.update(bot.id, bot.next_update(), bot)
        server.pass_time(1)
        if self.mishap("kill before a commit", 0.02):
            server.restart()
        server.commit()
        if self.mishap("kill after a commit", 0.02):
            server.restart()
        assert self.faults == []
        stored = server.core.scaler.lifecycle.started
        assert self.machines.keys() <= stored.keys(), "a machine runs that the server does not know"

    def run(self):
        for _ in range(ROUGH_SECONDS):
            self.second()
        self.is_rough = False
        for _ in range(2000):
            self.second()
            if not (self.server.core.jobs.live or self.server.core.scaler.lifecycle.started):
                break


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_job_runs_once_and_no_machine_is_left(seed):
    cloud = Cloud(seed)
    try:
        cloud.run()
        core = cloud.server.core
        assert (cloud.machines, core.scaler.lifecycle.started, core.fleet.bots, core.holds.by_bot) == ({}, {}, {}, {})
        assert len(cloud.endings) == cloud.submitted > 0 < cloud.seen["stopped"]
        assert {(job.state, len(job.attempts)) for job in cloud.endings.values()} == {(State.COMPLETED, 1)}
    finally:
        cloud.server.close()

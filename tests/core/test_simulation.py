"""Seeded farms full of faults. $MATCHYARD_SEEDS says how many; replay one as test_a_farm_with_faults[SEED]."""

import os
import random
from collections import Counter

import pytest

from matchyard.common.errors import Code, NotFound, NotReady
from matchyard.common.limits import MIB
from matchyard.protos import fleet_pb2, jobs_pb2, records_pb2
from matchyard.protos import remote_execution_pb2 as re_pb
from matchyard.scheduler.core.duplicate_bot_ids import ANSWER_SECONDS, Claim
from matchyard.scheduler.core.model import (
    Availability,
    BotStatus,
    Hold,
    Policy,
    Reason,
    Reservation,
    State,
    Usage,
    UserLimits,
)
from matchyard.storage.digests import Digest
from tests.core.invariants import Invariants, fits, picture
from tests.core.rerun_invariants import check_nothing_more_should_give_way
from tests.core.rig import pairs
from tests.core.simulated_bot import Hardware, SimulatedBot
from tests.core.simulated_server import SimulatedServer, acting_as, operation_name

SEEDS = int(os.environ.get("MATCHYARD_SEEDS") or 200)
STEPS = 500

PHONES = (("p1", "model=pixel api=34"), ("p2", "model=pixel api=33"), ("g1", "model=galaxy api=34"))
HARDWARE = [
    Hardware("os=linux resources:cpu=4 resources:memory=4GiB", 4),
    Hardware("os=linux resources:cpu=4 gpu=a100 resources:memory=8GiB", 3),
    Hardware("os=linux", 1, holds_while_busy=False, is_current=False),
    Hardware("os=darwin xcode=15.4 resources:cpu=2", 2, is_current=False),
    Hardware("os=linux resources:cpu=4", 4, PHONES),
    Hardware("os=linux resources:memory=2GiB", 2, PHONES[:2], holds_while_busy=False, is_current=False),
]
NEEDS = [
    "",
    "",
    "os=linux",
    "os=macos xcode=>=15.2",
    "gpu=a100|h100",
    "gpu=!a100",
    "id=!b0",
    "resources:cpu=1",
    "resources:cpu=1",
    "resources:cpu=2 os=linux",
    "resources:cpu=4",
    "resources:memory=2GiB",
    "device:d:model=pixel",
    "device:d:api=>=34 resources:cpu=1",
    "device:d:id=p2",
    "device:a:api=34 device:b:model=pixel",
    "os=plan9",
]


OLGA = acting_as("olga")


def relative(spec, first_id):
    """As a request has it, where -1 is its first job."""
    spec = jobs_pb2.JobSpec.FromString(spec.SerializeToString())
    for others in (spec.after, spec.after_any, *(given.jobs for given in spec.input_from)):
        others[:] = [other if other < first_id else first_id - other - 1 for other in others]
    spec.follows = spec.follows and first_id - spec.follows - 1
    return spec


class Farm:
    def __init__(self, seed):
        self.random = random.Random(seed)
        policy = Policy(
            unmatched_timeout=15,
            unwatched_timeout=15,
            bot_timeout=20,
            bot_memory=40,
            transfer_allowance=15,
            quarantine_strikes=2,
            users={"capped": UserLimits(running=2)} if seed % 2 else {},
        )
        self.seen = Counter()
        self.rules = Invariants(policy)
        self.server = SimulatedServer(policy, self.rules, self.check)
        self.bots = [
            SimulatedBot(f"b{i}", self.random.choice(HARDWARE), lambda: self.server.now)
            for i in range(self.random.randint(2, 5))
        ]
        self.last_id = 0

    @property
    def core(self):
        return self.server.core

    def check(self, server):
        self.rules.check(server.core, server.polls, server.now)
        self.seen["saving"] += any(bot.saving_for for bot in server.core.fleet.bots.values())
        self.seen["back-off"] += any(job.retry_at for job in server.core.jobs.live.values())
        self.seen["throttled"] += any(
            job.shape and job.max_running and server.core.queue.shares_of(job)[1].is_capped
            for job in server.core.jobs.live.values()
        )
        self.seen["strays"] += any(bot.strays for bot in server.core.fleet.bots.values())

    def chance(self, probability):
        return self.random.random() < probability

    def run(self):
        weights = {
            self.poll: 30,
            self.end_process: 16,
            self.answer: 14,
            self.pass_time: 12,
            self.submit: 4,
            self.execute: 4,
            self.use_operation: 2,
            self.cancel: 1.5,
            self.change_priority: 1,
            self.submit_filler: 1,
            self.submit_urgent: 3,
            self.await_preemption: 1,
            self.hold: 2,
            self.reserve: 0.7,
            self.crash: 0.7,
            self.stall: 0.5,
            self.hang: 0.4,
            self.twin: 0.7,
            self.repeat: 1.5,
            self.change_hardware: 1.5,
            self.change_status: 1.5,
            self.restart: 1,
        }
        # Each farm has its own mix, so that some are calm enough for long queues and some never settle.
        mix = [weight * self.random.choice([0.3, 1, 1, 2]) for weight in weights.values()]
        for step in self.random.choices(list(weights), mix, k=STEPS):
            step()
        self.heal()

    # Clients and operators

    def spec(self, needs, cacheable=False, **fields):
        """Also tells the rules what the next job will be."""
        timeout = self.rules.timeouts[self.last_id + 1] = self.random.choice([1, 5, 3600])
        platform = {"properties": [{"name": key, "value": value} for key, value in pairs(needs)]}
        action = re_pb.Action(timeout={"seconds": timeout}, platform=platform, do_not_cache=not cacheable)
        action.input_root_digest.CopyFrom(Digest.of(b"").to_proto())
        fields = {"group": self.random.choice("xy"), "priority": self.random.choice([0, 0, 0, -1, 1])} | fields
        fields["name"] = self.random.choice(["", "//a", "//b"])
        spec = jobs_pb2.JobSpec(action_digest=self.server.actions.add(action).to_proto(), **fields)
        self.rules.requests[self.last_id + 1] = (needs, spec)
        return spec

    def user(self):
        return self.random.choice(["ann", "bob", "capped"])

    def submit(self):
        specs, first_id = [], self.last_id + 1
        stop_after_failures = self.random.choice([0, 0, 1, 2])
        line, max_running = self.random.choice([0, 0, 1]), self.random.choice([0, 0, 0, 1, 2])
        for _ in range(self.random.randint(1, 4)):
            needs, recent = self.random.choice(NEEDS), range(max(1, self.last_id - 5), self.last_id + 1)
            spec = self.spec(
                needs,
                bots=[bot.id for bot in self.random.sample(self.bots, self.random.choice([0, 0, 0, 1, 2]))],
                exclusive=self.chance(0.1),
                reservation="demo" if self.chance(0.1) else "",
                max_attempts=self.random.choice([0, 0, 1, 5]),
                after=[other for other in recent if self.chance(0.06)],
                after_any=[other for other in recent if self.chance(0.06)],
                stop_after_failures=stop_after_failures,
                line=line,
                max_running=max_running,
                retries=self.random.choice([0, 0, 1, 2]),
                preemptible=self.chance(0.5),
            )
            if spec.after and self.chance(0.6):
                spec.input_from.add(jobs=spec.after)
            if line and specs and self.last_id not in spec.after_any:
                spec.after_any.append(self.last_id)
            named = [bot for bot in self.bots if not spec.bots or bot.id in spec.bots]
            if spec.reservation or self.chance(0.1) or not any(fits(needs, b.id, b.full_hardware) for b in named):
                spec.start_within_seconds = 30
            specs.append(spec)
            self.last_id += 1
            if self.chance(0.15):
                spec.exclusive = spec.exclusive or "device:" not in needs
                spec.retries, spec.preemptible = 0, False
                second = jobs_pb2.JobSpec.FromString(spec.SerializeToString())
                del second.after[:], second.after_any[:]
                second.follows = self.last_id
                specs.append(second)
                self.last_id += 1
                self.rules.requests[self.last_id] = (needs, second)
                self.rules.timeouts[self.last_id] = self.rules.timeouts[second.follows]
        ids = self.server.submit([relative(spec, first_id) for spec in specs], self.user())
        assert ids == list(range(first_id, self.last_id + 1))

    def submit_one(self, needs, **fields):
        spec = self.spec(needs, start_within_seconds=60, **fields)
        self.last_id += 1
        self.server.submit([spec], self.user())

    def submit_filler(self):
        for _ in range(3):
            self.submit_one(self.random.choice(NEEDS[:-1]), preemptible=True, priority=self.random.randint(1, 3))
        self.poll()

    def submit_urgent(self):
        """It wants a bot on which a pre-emptible job runs."""
        if leases := [job.lease for job in self.core.jobs.live.values() if job.lease and job.preemptible]:
            lease = self.random.choice(leases)
            needs = self.random.choice([self.rules.requests[lease.job.id][0], "resources:cpu=4"])
            bots, priority = [lease.bot.id] * self.chance(0.7), self.random.randint(-2, 1)
            self.submit_one(
                needs, bots=bots, priority=priority, exclusive=self.chance(0.3), preemptible=self.chance(0.3)
            )
            self.await_preemption()

    def execute(self):
        spec = self.spec(self.random.choice(NEEDS), cacheable=self.chance(0.7))
        self.server.execute(records_pb2.JobOrigin(user=self.user(), spec=spec, target=spec.name))
        self.last_id = self.server.state.last_job_id  # Unchanged if it has joined an identical job.

    def use_operation(self):
        live = self.core.jobs.live.values()
        if operations := [(job, one) for job in live for one in job.callers if not (one.deleted or one.cancelled)]:
            job, caller = self.random.choice(operations)
            if self.chance(0.3):
                self.server.call(self.server.engine.operations.cancel(operation_name(job, caller), OLGA))
            elif self.chance(0.2):
                self.server.call(self.server.engine.operations.delete(operation_name(job, caller), OLGA))
            else:
                self.server.toggle_watching(job, caller)

    def cancel(self):
        running = [job for job in self.core.jobs.live.values() if job.lease or self.chance(0.2)]
        if running:
            chosen = jobs_pb2.JobFilter(ids=[self.random.choice(running).id])
            self.server.call(self.server.engine.removal.cancel(chosen, OLGA))

    def change_priority(self):
        if waiting := [job.id for job in self.core.jobs.live.values() if job.state == State.PENDING]:
            chosen, priority = jobs_pb2.JobFilter(ids=[self.random.choice(waiting)]), self.random.randint(-2, 2)
            self.server.call(self.server.engine.updates.change_priority(chosen, priority, OLGA))

    def await_preemption(self):
        for _ in range(3):
            self.server.pass_time(0.5)
        check_nothing_more_should_give_way(self.rules, self.core, self.server.now)

    def hold(self):
        if self.rules.held and self.chance(0.6):
            self.set_hold(*self.random.choice(sorted(self.rules.held)), None)
        else:
            kind = self.random.choice([Availability.DRAINING, Availability.QUARANTINED])
            self.set_hold(self.random.choice(self.bots).id, self.random.choice(["", "p1", "g1"]), Hold(kind, "work"))

    def set_hold(self, bot_id, device, hold):
        kind = "RESUME" if hold is None else "DRAIN" if hold.kind == Availability.DRAINING else "QUARANTINE"
        request = fleet_pb2.SetHoldRequest(bot=bot_id, device=device, hold=kind, reason=hold and hold.reason)
        before = set(self.rules.held)
        (self.rules.held.add if hold else self.rules.held.discard)((bot_id, device))
        try:
            # A drain of what is quarantined changes nothing.
            self.server.call(self.server.engine.administration.set_hold(request, OLGA), may_change_nothing=True)
        except NotFound:
            self.rules.held = before

    def reserve(self):
        bot_id, now = self.random.choice(self.bots).id, self.server.now
        name = self.random.choice(["demo", "demo", "other"])
        until = 0 if self.chance(0.2) else now + self.random.uniform(5, 40)
        before = dict(self.rules.reservations)
        self.rules.reservations[bot_id] = Reservation(name, until)
        try:
            self.server.call(self.server.engine.administration.reserve(name, [bot_id], until, OLGA))
        except (NotFound, NotReady):
            self.rules.reservations = before

    # Bots

    def poll(self, bot=None):
        """Unless the bot is named, the reply may be lost."""
        is_heard = bot or self.chance(0.93)
        bot = bot or self.random.choice(self.bots)
        if bot.stalled_until > self.server.now:
            return
        if not bot.session:
            bot.asked_at = bot.asked_at or self.server.now
            if self.server.claim(bot, bot.asked_at, bot if is_heard else None) != Claim.UNDECIDED:
                bot.asked_at = None
        elif not self.server.update(bot.id, bot.next_update(), bot if is_heard else None):
            self.seen["expired session"] += 1
            bot.crash()
        else:
            for lease in self.core.fleet.bots[bot.id].leases.values():
                is_held = lease.job.lease is lease and (lease.id in bot.processes or not bot.hardware.is_current)
                is_overdue = is_held and self.rules.is_overdue(lease.job, bot, self.server.now)
                assert not is_overdue, f"job {lease.job.id} outlives its timeout"

    def hang(self):
        """No command ends for a while, not even at its timeout."""
        for _ in range(3):
            self.server.pass_time(self.random.uniform(8, 14))
            for bot in self.bots:
                self.poll(bot)

    def twin(self):
        bot, asked_at = self.random.choice(self.bots), self.server.now
        holder = self.core.fleet.bots.get(bot.id)
        is_well = holder and bot.session and holder.session == bot.session and bot.stalled_until <= asked_at
        if is_well and bot.hardware.is_current and not holder.is_leaving and bot.status == BotStatus.OK:
            assert self.server.claim(bot, asked_at) == Claim.UNDECIDED
            self.server.pass_time(self.random.uniform(0.1, ANSWER_SECONDS))
            self.poll(bot)
            if bot.session:
                assert self.server.claim(bot, asked_at) == Claim.REFUSED
                self.seen["twin"] += 1
            else:
                self.server.hang_up(bot.id)

    def answer(self):
        """Replies that waited for a commit reach their bots."""
        self.server.commit()

    def end_process(self):
        if processes := [(bot, lease_id) for bot in self.bots for lease_id in bot.processes]:
            bot, lease_id = self.random.choice(processes)
            endings = [{}] * 8 + [
                {"exit_code": 1},
                {"exit_code": 137},
                {"code": Code.DEADLINE_EXCEEDED},
                {"code": Code.FAILED_PRECONDITION},
                {"code": Code.UNAVAILABLE, "handed_back": True},
                *[{"code": Code.INTERNAL}] * (12 if bot.id == "b1" else 1),
            ]
            ending, peak = self.random.choice(endings), self.random.choice([10, 200, 900, 1900, 5000]) * MIB
            usage = Usage(0.5, peak, "kernel" if ending.get("exit_code") == 137 else "")
            bot.end_process(lease_id, usage=usage, **ending)

    def crash(self):
        bot = self.random.choice(self.bots)
        bot.crash()
        self.server.hang_up(bot.id)

    def stall(self):
        self.random.choice(self.bots).stalled_until = self.server.now + self.random.choice([10, 30, 70])

    def repeat(self):
        """An old update arrives again, and nobody waits for its reply."""
        bot = self.random.choice(self.bots)
        if bot.sent:
            update = self.random.choice(bot.sent[-6:])
            bot.has_misled = bot.has_misled or update is not bot.sent[-1]
            self.server.update(bot.id, update, None)

    def change_hardware(self):
        bot = self.random.choice(self.bots)
        full = bot.full_hardware
        bot.hardware = full._replace(
            host=full.host.replace("cpu=4", "cpu=2").replace("15.4", "15.0") if self.chance(0.2) else full.host,
            devices=tuple(
                (handle, text + (" out-of-service=flat" if self.chance(0.15) else ""))
                for handle, text in full.devices
                if self.chance(0.8)
            ),
        )

    def change_status(self):
        self.random.choice(self.bots).status = self.random.choice([BotStatus.OK] * 12 + list(BotStatus))

    # The server

    def pass_time(self):
        self.server.pass_time(self.random.uniform(0, 4))

    def restart(self):
        is_all_committed = self.chance(0.7)
        if is_all_committed:
            self.server.commit()
        before = picture(self.core)
        self.server.restart()
        if is_all_committed:
            assert picture(self.core) == before
        self.server.pass_time(0)
        running = [job for job in self.core.jobs.live.values() if job.lease]
        self.seen["stopping over a restart"] += any(job.attempts[-1].preempted_for for job in running)
        self.seen["lease kept over a restart"] += self.core.queue.running

    def heal(self):
        """The faults stop, and everything has to end."""
        for bot in self.bots:
            bot.hardware, bot.status, bot.stalled_until = bot.full_hardware, BotStatus.OK, 0
        for _ in range(200):
            for bot_id, holds in list(self.core.holds.by_bot.items()):
                self.seen["automatic quarantine"] += bool(holds.bot and "automatic" in holds.bot.reason)
                for device in [*holds.devices, *[""] * bool(holds.bot)]:
                    self.set_hold(bot_id, device, None)
            for bot in self.bots:
                for lease_id in list(bot.processes):
                    bot.end_process(lease_id)
                self.poll(bot)
            self.answer()
            self.server.pass_time(5)
            if not (self.core.jobs.live or self.core.queue.running):
                break
        self.server.commit()
        self.server.fold()


def run(seed):
    farm = Farm(seed)
    try:
        farm.run()
        assert not farm.server.actions.pins, "an ended job still pins its inputs"
        stored = dict(farm.server.tables.execute("SELECT id, state FROM jobs"))
    finally:
        farm.server.close()
    return farm, stored


def ended_by_server(farm):
    """The jobs whose timeout the server enforced, each with its bot."""
    bots = {bot.id: bot for bot in farm.bots}
    timed_out = [job for job in farm.rules.endings.values() if job.reason == Reason.Timeout]
    return [(job, bots[job.attempts[-1].bot_id]) for job in timed_out if job.outcome.message != "mishap"]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_farm_with_faults(seed):
    farm, stored = run(seed)
    core, endings = farm.core, farm.rules.endings
    assert {job.id: core.jobs.waits.explain(job).summary for job in core.jobs.live.values()} == {}
    assert sorted(endings) == list(range(1, farm.last_id + 1))
    assert stored == {job.id: job.state for job in endings.values()}
    succeeded = {lease_id for bot in farm.bots for lease_id in bot.succeeded}
    assert all(job.attempts[-1].lease_id in succeeded for job in endings.values() if job.state == State.COMPLETED)
    for job, bot in ended_by_server(farm):
        assert farm.rules.is_overdue(job, bot, job.ended_at), f"job {job.id} was ended before its time"
    assert not (core.jobs.stopping or core.queue.users or core.queue.throttles or core.jobs.batches)
    for bot in core.fleet.bots.values():
        assert not (bot.leases or bot.busy_devices or any(bot.used.values()) or bot.exclusive or bot.saving_for)


@pytest.mark.slow
def test_the_farms_meet_every_ending_and_mishap():
    reasons = {reason.name for reason in Reason} - {"WaitingForScheduling", "Dependency"}
    mishaps = {"saving", "strays", "expired session", "lease kept over a restart", "automatic quarantine"}
    mishaps |= {"back-off", "twin", "our bot overran", "other bot overran", "estimate", "run again after a kill"}
    mishaps |= {"throttled", "retried", "succeeded after a retry", "pre-empted", "stopping over a restart"}
    kinds = {"COMPLETED", "FAILED", "CANCELLED", "pair", "dependent", "inputs from a job", "reserved", "merged"}
    seen = Counter()
    for seed in range(100):
        farm, _ = run(seed)
        seen += farm.seen
        seen.update(f"{'our' if bot.hardware.is_current else 'other'} bot overran" for _, bot in ended_by_server(farm))
        for job in farm.rules.endings.values():
            seen.update([job.reason.name, job.state.name])
            seen["pair"] += bool(job.follows and job.attempts)
            seen["dependent"] += bool(job.after and job.attempts)
            seen["inputs from a job"] += bool(farm.rules.requests[job.id][1].input_from and job.attempts)
            seen["reserved"] += bool(job.demand.reservation and job.attempts)
            seen["estimate"] += any(attempt.expected_memory for attempt in job.attempts)
            seen["run again after a kill"] += any(attempt.usage.killer for attempt in job.attempts[:-1])
            seen["retried"] += job.retries_used
            seen["succeeded after a retry"] += job.retries_used and job.state == State.COMPLETED
            seen["pre-empted"] += any(attempt.preempted_for for attempt in job.attempts[:-1])
            seen["merged"] += len(job.callers) > 1
        if set(+seen) == reasons | mishaps | kinds:
            break
    assert set(+seen) == reasons | mishaps | kinds


def test_a_seed_replays_exactly():
    def story(farm):
        return [(job.id, job.ended_at, job.attempts, job.outcome) for job in farm.rules.endings.values()]

    assert story(run(1)[0]) == story(run(1)[0])

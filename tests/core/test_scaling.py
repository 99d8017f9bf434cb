"""Bots on demand: how many the core starts, and when it drains and stops them."""

import pytest

from matchyard.common.errors import NotReady
from matchyard.common.limits import GIB
from matchyard.scheduler.core.model import (
    Availability,
    BotStatus,
    Estimate,
    Hold,
    Reservation,
    State,
    UserLimits,
)
from matchyard.scheduler.core.retirement import Retirement
from matchyard.scheduler.core.scaling.entries import Failure, OnDemand
from matchyard.scheduler.core.scaling.scaler import COMMANDS_MAX
from matchyard.scheduler.core.sight import Sight
from tests.core.rig import Rig, offer, where

HOST = "os=linux resources:cpu=8"
NO_QUOTA = Failure("the command exited with 1", "no quota")


def entry(properties=HOST, slots=4, devices=None, instance="", *, outside=False, **fields):
    commands = {} if outside else {"start": ("up",), "stop": ("down",), "bots_max": 10}
    fields = commands | {"idle_seconds": 60, "boot_seconds": 100} | fields
    return OnDemand(instance, offer(properties, devices, slots), **fields)


class Cloud(Rig):
    def __init__(self, entries=None, **policy):
        super().__init__(on_demand=entries or {"burst": entry()}, **policy)
        self.lifecycle = self.core.scaler.lifecycle

    def ordered(self, seconds=1):
        """The commands since the last call, such as 'up burst-1'."""
        self.advance(seconds)
        commands, self.commands = self.commands, []
        return [f"{command.arguments[0]} {command.bot_id}" for command in commands]

    def boot(self, *ids, properties=HOST, slots=4):
        for bot_id in ids:
            self.lifecycle.start_ended(bot_id, None, self.now)
        return [self.bot(bot_id, properties, slots=slots) for bot_id in ids]

    def switch_off(self, bot):
        self.poll(bot, status=BotStatus.BOT_TERMINATING)
        self.silence(bot)
        self.lifecycle.stop_ended(bot.id, None, self.now)

    def fail_start(self, *ids):
        """The stop command then tidies up."""
        for bot_id in ids:
            self.lifecycle.start_ended(bot_id, NO_QUOTA, self.now)
        assert sorted(self.ordered()) == sorted(f"down {bot_id}" for bot_id in ids)
        for bot_id in ids:
            self.lifecycle.stop_ended(bot_id, None, self.now)

    def jobs(self, number, needs="", **fields):
        return self.submit_all([self.new(needs, **fields) for _ in range(number)])

    def wanted(self):
        self.advance(1)
        return [scale.wanted for scale in self.core.scaler.scales.values()]


@pytest.mark.parametrize(
    ("jobs", "bots"),
    [
        ([], 0),
        ([(1, "", {})], 1),
        ([(9, "", {})], 3),
        ([(1000, "", {})], 10),
        ([(5, "resources:cpu=4", {})], 3),
        ([(3, "resources:cpu=5", {}), (3, "resources:cpu=3", {})], 3),
        ([(3, "", {"exclusive": True})], 3),
        ([(5, "device:phone:os=android", {})], 3),
        ([(50, "os=macos", {}), (50, "resources:cpu=9", {}), (50, "device:phone:os=ios", {})], 0),
        ([(50, "", {"reservation": "lab"}), (50, "id=other", {})], 0),
        ([(50, "", {"max_running": 5, "group": "sweep"})], 2),
        ([(25, "", {"user": "capped"}), (25, "os=linux", {"user": "capped", "priority": 3})], 3),
    ],
)
def test_it_starts_as_many_bots_as_the_jobs_can_use(jobs, bots):
    phones = {"a": "os=android", "b": "os=android"}
    rig = Cloud({"burst": entry(devices=phones)}, users={"capped": UserLimits(running=12)})
    for number, needs, fields in jobs:
        rig.jobs(number, needs, **fields)
    assert rig.ordered(20) == [f"up burst-{number + 1}" for number in range(bots)]
    assert rig.wanted() == [bots]


def test_jobs_that_wait_for_others_start_nothing():
    rig = Cloud()
    first = rig.submit("os=macos")
    rig.jobs(20, after=(first.id,))
    assert rig.ordered(5) == []


def test_booting_bots_count_as_capacity_and_job_why_says_so():
    rig = Cloud({"burst": entry(bots_max=3)})
    job, *_ = rig.jobs(5)
    assert rig.ordered() == ["up burst-1", "up burst-2"]
    rig.jobs(3)
    assert rig.ordered(40) == []
    assert rig.why(job).endswith("is started on demand; 2 bots of burst are starting, for 40s so far")
    *_, last = rig.jobs(30)
    assert rig.ordered() == ["up burst-3"]
    rig.boot("burst-1", "burst-2", "burst-3")
    assert rig.ordered(5) == []
    assert rig.why(last).endswith("; burst has reached its maximum of 3 bots")
    assert "burst" not in rig.why(rig.submit("os=macos"))


def test_a_job_counts_for_the_first_entry_that_fits_and_can_grow():
    rig = Cloud({"cheap": entry(bots_max=2), "gpu": entry(f"{HOST} gpu=a100")})
    rig.jobs(8)
    assert rig.wanted() == [2, 0]
    rig.jobs(5)
    rig.jobs(4, "gpu=a100")
    assert rig.wanted() == [2, 3]


def test_a_bot_between_two_updates_still_counts_as_room():
    rig = Cloud()
    rig.silence(rig.bot("fixed", HOST, slots=4))
    rig.jobs(5)
    assert rig.ordered(3) == ["up burst-1"]


def test_an_idle_bot_is_stopped_and_its_name_comes_back_undrained():
    rig = Cloud()
    [job] = rig.jobs(1)
    rig.ordered()
    [bot] = rig.boot("burst-1")
    assert rig.ordered(500) == []
    rig.finish(job)
    assert rig.ordered(60) == []
    assert rig.ordered(3) == ["down burst-1"]
    assert bot.availability == (Availability.DRAINING, "scaling down")
    rig.switch_off(bot)
    assert rig.ordered() == []
    assert (rig.core.fleet.bots, rig.lifecycle.started, rig.core.holds.by_bot) == ({}, {}, {})
    [job] = rig.jobs(1)
    assert rig.ordered() == ["up burst-1"]
    rig.boot("burst-1")
    assert where(job) == "burst-1"


def test_a_bot_that_outlives_its_stop_gets_no_job_and_is_stopped_again():
    rig = Cloud({"burst": entry(bots_max=1)})
    rig.boot("burst-1")
    assert rig.ordered(3) == ["down burst-1"]
    rig.lifecycle.stop_ended("burst-1", None, rig.now)
    [job] = rig.jobs(1)
    [bot] = rig.boot("burst-1")  # Its supervisor has even started it again.
    declared = rig.core.scaler.scales["burst"].declared
    assert rig.ordered(30) == [] and not declared.progress.is_failing
    assert rig.ordered(31) == ["down burst-1"]
    assert job.state == State.PENDING
    rig.lifecycle.stop_ended("burst-1", None, rig.now)
    assert rig.ordered(5) == [] and declared.progress.is_failing
    assert rig.why(job).endswith("burst-1 could not be stopped: the command succeeded, but the bot is still connected")
    rig.switch_off(bot)
    assert rig.ordered(2) == ["up burst-1"] and not declared.progress.is_failing


def test_jobs_that_are_spread_thinly_do_not_keep_every_bot():
    rig = Cloud()
    jobs = rig.jobs(12)
    rig.ordered()
    bots = rig.boot("burst-1", "burst-2", "burst-3")
    kept = jobs[::4]
    for job in set(jobs) - set(kept):
        rig.finish(job)
    assert rig.ordered(200) == [], "no busy bot is stopped"
    assert [bot.in_service for bot in bots] == [True, False, False]
    more = rig.jobs(5)
    assert rig.ordered(2) == [], "a drained bot is put back before a new one is started"
    assert [where(job) for job in more] == ["burst-1"] * 3 + ["burst-2"] * 2
    rig.finish(kept[2])
    assert rig.ordered() == ["down burst-3"]


def test_running_jobs_that_cannot_share_a_bot_each_keep_one():
    rig = Cloud()
    rig.jobs(3, "resources:cpu=5")
    rig.ordered()
    bots = rig.boot("burst-1", "burst-2", "burst-3")
    assert rig.ordered(200) == []
    assert rig.wanted() == [3] and all(bot.in_service for bot in bots)


def test_jobs_too_short_for_a_round_to_see_keep_a_bot():
    rig = Cloud()
    [job] = rig.jobs(1)
    rig.ordered()
    rig.boot("burst-1")
    for _ in range(10):
        rig.now += 0.1
        rig.finish(job)
        assert rig.ordered(30) == []
        [job] = rig.jobs(1)


def test_the_minimum_is_kept_and_a_lost_bot_is_stopped_and_replaced():
    rig = Cloud({"burst": entry(bots_min=2)})
    assert rig.ordered() == ["up burst-1", "up burst-2"]
    first, _ = rig.boot("burst-1", "burst-2")
    assert rig.ordered(300) == []
    rig.silence(first)
    assert rig.ordered(32) == ["up burst-3", "down burst-1"]


def test_a_rebooting_bot_has_its_boot_timeout_to_come_back():
    rig = Cloud({"burst": entry(bots_min=1)})
    rig.ordered()
    [bot] = rig.boot("burst-1")
    rig.advance(1)
    rig.poll(bot, status=BotStatus.HOST_REBOOTING)
    rig.silence(bot)
    assert rig.ordered(95) == []
    assert "down burst-1" in rig.ordered(10)


def test_an_operators_drain_stays_and_its_id_is_not_started():
    rig = Cloud({"burst": entry(bots_max=2)})
    [job] = rig.jobs(1)
    rig.ordered()
    [bot] = rig.boot("burst-1")
    rig.hold(bot, drain := Hold(Availability.DRAINING, "bad disk"))
    assert rig.ordered(100) == []
    rig.finish(job)
    assert rig.ordered(62) == ["down burst-1"]
    rig.switch_off(bot)
    job, *_ = rig.jobs(20)
    assert rig.ordered(3) == ["up burst-2"]
    assert rig.core.holds.of("burst-1").bot == drain
    assert rig.why(job).endswith("has reached its maximum of 2 bots, counting the hold on burst-1")
    rig.hold(bot, None)
    assert rig.ordered() == ["up burst-1"]


def test_a_bot_that_is_reserved_or_named_by_a_job_runs():
    rig = Cloud()
    job = rig.submit(bots=["burst-7"])
    assert rig.ordered(5) == ["up burst-7"]
    assert rig.why(job).endswith("; 1 bot of burst is starting, for 4s so far")
    assert rig.why(rig.submit(bots=["burst"])).endswith("those of that entry are burst-1 and so on")
    rig.boot("burst-7")
    rig.finish(job)
    rig.core.holds.reserve(Reservation("mine", rig.now + 500), ["burst-7"], "olga", rig.now)
    assert rig.ordered(499) == []
    assert rig.ordered(3) == ["down burst-7"]


def test_a_failed_start_backs_off_and_one_bot_at_a_time_is_tried():
    rig = Cloud()
    job, *_ = rig.jobs(12)
    assert len(rig.ordered()) == 3
    rig.fail_start("burst-1", "burst-2", "burst-3")
    said = "the last start of burst failed 1s ago: the command exited with 1{}, and the next try is in 4s"
    assert rig.why(job).endswith(said.format(" (no quota)"))
    assert rig.core.jobs.waits.explain(job, Sight(frozenset({""}))).summary.endswith(said.format(""))
    for pause, bot_id in [(5, "burst-4"), (10, "burst-5"), (20, "burst-6")]:
        assert rig.ordered(pause - 2) == []
        assert rig.ordered() == [f"up {bot_id}"]
        rig.fail_start(bot_id)
    assert rig.ordered(60) == ["up burst-7"]
    rig.boot("burst-7")
    assert rig.ordered(2) == ["up burst-8", "up burst-9"]
    assert "failed" not in rig.why(rig.submit())


def test_the_next_entry_stands_in_for_one_that_fails():
    rig = Cloud({"spot": entry(), "dear": entry()})
    rig.jobs(1)
    assert rig.ordered() == ["up spot-1"]
    rig.lifecycle.start_ended("spot-1", NO_QUOTA, rig.now)
    assert rig.ordered(50) == ["up dear-1", "down spot-1"]


def test_a_bot_that_never_connects_is_stopped_and_so_is_one_that_comes_too_late():
    rig = Cloud()
    [job] = rig.jobs(1)
    assert rig.ordered(100) == ["up burst-1"]
    assert rig.ordered() == ["down burst-1"]
    assert "failed 1s ago: burst-1 did not connect within 1m40s" in rig.why(job)
    rig.cancel(job)
    rig.lifecycle.stop_ended("burst-1", None, rig.now)
    assert rig.ordered(200) == [] and not rig.lifecycle.started
    rig.bot("burst-1", HOST)
    rig.bot("burst-2", HOST, instance="another-team")
    assert rig.ordered(100) == ["down burst-1"]


def test_a_bot_that_lacks_what_its_entry_declares_is_a_failed_start():
    rig = Cloud({"burst": entry("gpu=a100")})
    [job] = rig.jobs(1, "gpu=a100")
    rig.ordered()
    rig.boot("burst-1")
    assert rig.ordered(2) == []
    assert "burst-1 came up without all that its entry declares (such bots lack gpu=a100)" in rig.why(job)


def test_a_failed_stop_is_repeated_until_an_operator_forgets_the_bot():
    rig = Cloud({"burst": entry(bots_max=1)})
    [job] = rig.jobs(1)
    rig.ordered()
    with pytest.raises(NotReady, match="has yet to stop it"):
        Retirement(rig.core, "burst-1", "", "olga").finish(rig.now)
    assert rig.ordered(100) == ["down burst-1"]
    for pause in (5, 10, 20):
        rig.lifecycle.stop_ended("burst-1", Failure("the command exited with 3"), rig.now)
        assert rig.ordered(pause - 1) == []
        assert rig.why(job).endswith("burst-1 could not be stopped: the command exited with 3")
        assert rig.ordered() == ["down burst-1"]
    Retirement(rig.core, "burst-1", "", "olga").finish(rig.now)
    assert rig.ordered() == ["up burst-1"]


def test_only_so_many_start_commands_run_at_once():
    rig = Cloud({"burst": entry(bots_max=100)})
    rig.jobs(400)
    assert len(rig.ordered(5)) == COMMANDS_MAX
    rig.lifecycle.start_ended("burst-1", None, rig.now)
    assert rig.ordered(5) == [f"up burst-{COMMANDS_MAX + 1}"]


@pytest.mark.parametrize(("entries", "started"), [(["small", "large"], "large-1"), (["small"], "small-1")])
def test_an_estimate_of_memory_picks_the_entry_and_never_strands_a_job(entries, started):
    sizes = {"small": "resources:memory=2GiB", "large": "resources:memory=32GiB"}
    rig = Cloud({name: entry(sizes[name]) for name in entries})
    rig.core.placement.run_history.adopt({("", "//:link", "Link"): Estimate(1, 8 * GIB, rig.now)})
    job = rig.execute(target="//:link", mnemonic="Link")
    assert rig.ordered(10) == [f"up {started}"]
    rig.boot(started, properties=sizes[started[:-2]])
    assert rig.ordered(10) == []
    assert where(job) == started


def test_an_outside_scaler_is_told_of_running_jobs_too():
    rig = Cloud({"plain": entry("pool=k8s", outside=True), "gpu": entry("pool=k8s gpu=a100", outside=True)})
    assert rig.wanted() == [0, 0]
    rig.bot("fixed", slots=4)
    jobs = rig.jobs(12) + rig.jobs(4, "gpu=a100")
    assert rig.wanted() == [2, 1]
    for name, properties in [("pod-a", "pool=k8s"), ("pod-b", "pool=k8s"), ("pod-c", "pool=k8s gpu=a100")]:
        rig.bot(name, properties, slots=4)
        assert rig.wanted() == [2, 1]
    assert rig.core.queue.size == 0
    for job in jobs[:12]:
        rig.finish(job)
    assert rig.wanted() == [0, 1]
    assert rig.ordered(200) == []


def test_outside_bots_that_cannot_run_the_jobs_do_not_drive_the_number_up():
    rig = Cloud({"pods": entry(HOST, outside=True, bots_min=1, bots_max=5)})
    assert rig.wanted() == [1]
    rig.jobs(2, "resources:cpu=8")
    for number in range(2):
        rig.bot(f"pod-{number}", "os=linux resources:cpu=2")
    assert rig.wanted() == [2]
    rig.jobs(100)
    assert rig.wanted() == [5]

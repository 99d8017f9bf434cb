"""Jobs that cannot start, questions and stale timers add no work to other jobs. Work is counted in calls."""

import random
import sys

import pytest

from matchyard.scheduler.core import agenda
from matchyard.scheduler.core.model import Availability, Hold, UserLimits
from matchyard.scheduler.core.placement import queue, shortlists
from tests.core.rig import Rig, where

PHONE = {"P1": "model=pixel api=1000"}


def calls_of(work):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def cost_of_an_action(rig, **fields):
    def run():
        job = rig.submit("pool=ci", **fields)
        rig.finish(job)

    for _ in range(6):  # Each bot looks at the queue once.
        run()
    return calls_of(run)


STUCK = {
    "absent devices": lambda i: {"needs": f"device:phone:model=m{i}"},
    "absent device ids": lambda i: {"needs": f"device:phone:id=serial{i}"},
    "absent devices on a named bot": lambda i: {"needs": f"device:phone:model=m{i}", "bots": ["ci"]},
    "more than any bot has": lambda i: {"needs": f"resources:cpu={100 + i}"},
    "absent reservations": lambda i: {"reservation": f"r{i}"},
    "a device that is busy on another bot": lambda i: {"needs": f"device:tv:api=>={i}"},
    "a device that is busy on this bot": lambda i: {"needs": f"device:phone:api=>={i}"},
    "a quarantined device": lambda i: {"needs": f"device:watch:kind=watch device:watch:size=>={i}"},
    "resources in use": lambda i: {"needs": f"resources:ram={1000 + i}"},
    "many groups": lambda i: {"needs": "pool=absent", "group": f"g{i}"},
    "many users": lambda i: {"needs": "pool=absent", "user": f"u{i}"},
    "many priorities": lambda i: {"needs": "pool=absent", "user": f"u{i}", "priority": -i},
}


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("kind", STUCK)
def test_jobs_that_cannot_start_cost_the_others_nothing(kind, cap):
    def cost(stuck):
        rig = Rig(users={"": UserLimits(running=cap)})
        devices = PHONE | {"W1": "kind=watch size=1000"}
        rig.hold(
            rig.bot("ci", "pool=ci resources:cpu=4 resources:ram=4000", devices=devices, slots=4),
            Hold(Availability.QUARANTINED),
            "W1",
        )
        rig.bot("lab", "pool=lab", devices={"T1": "kind=tv api=1000"})
        assert where(rig.submit("device:tv:kind=tv", user="lab")) == "lab"
        assert where(rig.submit("device:phone:model=pixel resources:ram=3500", user="lab")) == "ci"
        waiting = [rig.submit(**STUCK[kind](i)) for i in range(stuck)]
        calls = cost_of_an_action(rig)
        assert not any(job.attempts for job in waiting)
        return calls

    assert cost(400) <= cost(100) * 1.05


def test_a_refused_shape_starts_once_a_bot_can_serve_it(rig):
    bot = rig.bot("ci", "pool=ci", devices=PHONE, slots=4)
    first = rig.submit("device:phone:model=pixel")
    busy = [rig.submit(f"device:phone:api=>={i}") for i in range(20)]
    absent = [rig.submit(f"device:phone:model=m{i}") for i in range(20)]
    reserved = rig.submit(reservation="nightly")
    cost_of_an_action(rig)
    rig.hold(bot, Hold(Availability.QUARANTINED), "P1")
    rig.finish(first)
    assert not any(map(where, busy))
    rig.hold(bot, None, "P1")
    assert rig.run_in_turn(busy) == busy
    rig.bot("other", "pool=ci", devices={"P1": "model=m7"})
    assert [job for job in (*absent, reserved) if job.lease] == [absent[7]]


def _schedule(seed):
    """Where and in which order a random stream of jobs starts."""
    rng, jobs, starts = random.Random(seed), [], []
    rig = Rig(users={"u0": UserLimits(running=2)})
    for i in range(6):
        devices = {f"D{n}": f"model=m{rng.randrange(3)}" for n in range(rng.randrange(3))}
        rig.bot(f"b{i}", f"resources:cpu={rng.choice([2, 4])}", devices=devices, slots=3)
    for _ in range(300):
        running = [job for job in jobs if job.lease]
        if running and rng.random() < 0.4:
            rig.finish(rng.choice(running))
        elif rng.random() < 0.1:
            bot = rng.choice(list(rig.core.fleet.bots.values()))
            rig.hold(bot, rng.choice([None, Hold(Availability.DRAINING)]), rng.choice(["", *bot.offer.devices]))
        else:
            n = rng.randrange(1, 5)
            choices = [f"device:a:model=m{n}", f"device:b:id=D{n // 2}", f"resources:cpu={n}", f"id=!b{n}"]
            fields = {"user": f"u{rng.randrange(4)}", "group": f"g{rng.randrange(3)}", "priority": rng.randrange(3)}
            fields |= {"bots": rng.choice([(), (), ["b1", "b2"]]), "exclusive": rng.random() < 0.1}
            jobs.append(rig.submit(" ".join(rng.sample(choices, rng.randrange(3))), **fields))
        starts.append([(job.id, where(job)) for job in jobs if job.lease])
    return starts


@pytest.mark.parametrize("seed", range(12))
def test_the_shortcuts_change_no_decision(seed, monkeypatch):
    def schedule(threshold):
        monkeypatch.setattr(shortlists, "SELECTIVE_SHAPES_TRIED_MAX", threshold)
        monkeypatch.setattr(shortlists, "LISTED_MAX", 1000)
        monkeypatch.setattr(queue, "BRANCHES_TRIED_MAX", threshold)
        return _schedule(seed)

    assert schedule(0) == schedule(10**9)


def test_a_bot_like_a_known_one_joins_without_trying_the_unmatched_shapes():
    def cost(stuck):
        rig = Rig()
        rig.bot("first", devices=PHONE)
        for i in range(stuck):
            rig.submit(f"device:phone:model=m{i}")
        rig.poll(rig.core.fleet.bots["first"])
        return calls_of(lambda: rig.bot("second", devices=PHONE))

    assert cost(400) <= cost(100) * 1.05


def test_a_question_about_one_host_costs_later_decisions_nothing(rig):
    for i in range(300):
        rig.bot(f"b{i}", f"pool=ci hostname=h{i}")
    before = cost_of_an_action(rig)
    assert rig.explain("hostname=h1").summary.startswith("1 of 300 bots")
    assert cost_of_an_action(rig) <= before * 1.05


def test_stale_timers_go_a_few_at_a_time_and_the_others_stay_in_order(monkeypatch):
    monkeypatch.setattr(agenda, "TIMERS_SIFTED_PER_STEP", 10)
    timers, fired, asked = agenda.Agenda(), [], []

    def fire(number, _):
        fired.append(number)

    for number in random.Random(1).sample(range(1000), 1000):
        timers.at(number, fire, number)
    timers.drop_timers(fire, lambda number: asked.append(number) or number < 100)
    for now in range(100):
        assert len(asked) <= 10
        asked.clear()
        timers.run_due(now, 1000)
        assert fired == list(range(now + 1))
    assert timers.timers == 0

"""Which jobs give way to an urgent one, and who gets the room."""

import random
from itertools import combinations

import pytest

from matchyard.scheduler.core.model import Availability, Hold, LeaseState, Report, State, UserLimits
from matchyard.scheduler.core.preemption.victims import PREEMPTIONS_PER_JOB_MAX
from tests.core.rig import Rig, where


def filler(rig, needs="", priority=5, **fields):
    return rig.submit(needs, priority=priority, preemptible=True, **fields)


def stopping(rig):
    rig.advance(1)
    return [job for job in rig.core.jobs.live.values() if job.lease and job.lease.state == LeaseState.CANCELLED]


def stop(rig, *jobs):
    for job in jobs:
        rig.poll(job.lease.bot, Report(job.lease.id, LeaseState.CANCELLED))


def test_a_job_gives_way_at_no_cost_and_only_once_its_process_has_gone():
    rig = Rig()
    rig.bot("a")
    slow = filler(rig, attempts_max=1)
    urgent = rig.submit()
    assert stopping(rig) == [slow] and (slow.state, urgent.state) == (State.RUNNING, State.PENDING)
    stop(rig, slow)
    assert (slow.state, where(urgent), slow.attempts_counted) == (State.PENDING, "a", 0)
    assert rig.run_in_turn([slow, urgent]) == [urgent, slow] and slow.state == State.COMPLETED


@pytest.mark.parametrize("running", [{"preemptible": False, "priority": 5}, {"preemptible": True, "priority": 0}])
def test_only_a_preemptible_job_that_is_less_urgent_gives_way(running):
    rig = Rig()
    rig.bot("a")
    rig.submit(**running)
    rig.submit()
    assert stopping(rig) == []


def test_nothing_gives_way_in_vain():
    rig = Rig(users={"capped": UserLimits(running=1)})
    rig.bot("a", "resources:cpu=4", slots=3)
    rig.submit("resources:cpu=2", user="capped")
    rig.submit(group="g", max_running=1)
    slow = filler(rig, "resources:cpu=2")
    rig.submit("resources:cpu=3")
    rig.submit("os=plan9")
    rig.submit(user="capped")
    rig.submit(group="g", max_running=1)
    assert stopping(rig) == []
    rig.hold(slow.lease.bot, Hold(Availability.DRAINING))
    rig.submit()
    assert stopping(rig) == []
    rig.hold(slow.lease.bot, None)
    assert stopping(rig) == [slow]


@pytest.mark.parametrize("seed", range(60))
def test_the_fewest_and_then_the_least_urgent_jobs_in_the_fleet_give_way(seed):
    rig, chance, by_bot = Rig(), random.Random(seed), {}
    for name in "abc":
        rig.bot(name, "resources:cpu=12", slots=13)
        by_bot[name], free = {}, 12
        while free:
            free -= (cpus := chance.randint(1, min(free, 5)))
            by_bot[name][filler(rig, f"resources:cpu={cpus}", chance.randint(1, 4), bots=[name])] = cpus
    wanted = chance.randint(1, 12)

    def cost(jobs):
        return len(jobs), sorted((-job.priority for job in jobs), reverse=True)

    sets = ((cpus, jobs) for cpus in by_bot.values() for size in range(13) for jobs in combinations(cpus, size))
    best = min(cost(jobs) for cpus, jobs in sets if sum(map(cpus.get, jobs)) >= wanted)
    urgent = rig.submit(f"resources:cpu={wanted}")
    victims = stopping(rig)
    assert cost(victims) == best
    stop(rig, *victims)
    assert where(urgent) == victims[0].attempts[0].bot_id


def test_among_equals_the_job_that_loses_least_work_gives_way():
    rig = Rig()
    rig.bot("a", slots=2)
    filler(rig)
    rig.advance(10)
    young = filler(rig)
    rig.submit()
    assert stopping(rig) == [young]


def test_room_that_comes_free_bit_by_bit_is_kept_for_the_urgent_job():
    rig = Rig()
    rig.bot("a", "resources:cpu=2", slots=4)
    first, second = filler(rig, "resources:cpu=1"), filler(rig, "resources:cpu=1")
    urgent = rig.submit("resources:cpu=2")
    assert stopping(rig) == [first, second]
    stop(rig, first)
    other = rig.submit("resources:cpu=1")
    assert stopping(rig) == [second] and (where(first), where(other)) == (None, None)
    stop(rig, second)
    assert where(urgent) == "a"


def test_a_slow_stop_makes_no_more_victims_and_its_room_goes_back_if_the_urgent_job_leaves():
    rig = Rig()
    for name in "ab":
        rig.bot(name)
        filler(rig)
    urgent = rig.submit()
    [victim] = stopping(rig)
    rig.advance(20)
    assert stopping(rig) == [victim]
    rig.cancel(urgent)
    stop(rig, victim)
    assert victim.lease and stopping(rig) == []


def test_each_urgent_job_stops_one_and_a_device_decides_which():
    rig = Rig()
    rig.bot("a", devices={"p8": "model=p8", "p6": "model=p6", "s": "model=s"}, slots=4)
    p8, _, s = (filler(rig, f"device:d:model={model}") for model in ("p8", "p6", "s"))
    rig.submit("device:d:model=p8")
    rig.submit("device:d:model=s")
    assert stopping(rig) == [p8, s]


def test_an_urgent_job_that_keeps_coming_back_stops_a_job_only_once():
    rig = Rig()
    rig.bot("a")
    slow, urgent = filler(rig), rig.submit()
    stop(rig, *stopping(rig))
    rig.fail_launch(urgent)
    rig.advance(10)
    assert (where(slow), urgent.state, stopping(rig)) == ("a", State.PENDING, [])


def test_a_job_that_has_given_way_often_is_left_to_finish():
    rig = Rig()
    rig.bot("a")
    slow = filler(rig)
    for _ in range(PREEMPTIONS_PER_JOB_MAX):
        urgent = rig.submit()
        stop(rig, *stopping(rig))
        rig.finish(urgent)
    rig.submit()
    assert (stopping(rig), where(slow)) == ([], "a")


def test_a_command_that_ends_by_itself_before_it_is_stopped_has_its_result():
    rig = Rig()
    bot = rig.bot("a")
    slow, urgent = filler(rig), rig.submit()
    rig.silent.add("a")
    rig.core.sessions.answer(bot, rig.now)
    assert stopping(rig) == [slow]
    rig.update(bot, Report(slow.lease.id, LeaseState.COMPLETED))
    assert (slow.state, slow.attempts[0].preempted_for, where(urgent)) == (State.COMPLETED, 0, "a")

"""The benchmarks still run. The policies' figures are in virtual time, so they can be checked too."""

import asyncio
from functools import partial

import pytest

from benchmarks import bursty_day, core, hungry_actions, policy, scheduling, servers, small_calls
from tests.worker.rig import need_bwrap


def test_the_core_benchmark_keeps_its_farms_steady():
    for size in (core.Size(1000, 100, stuck=9, has_records=True), core.Size(0, 100)):
        farm = core.Farm(size)
        farm.submit(size.jobs)
        queued = farm.core.queue.size
        assert farm.seconds_per_decision() > 0
        assert farm.core.queue.size == queued >= size.jobs


def test_learning_memory_spares_kills_and_time():
    unknown, ours = (
        hungry_actions.measure(hungry_actions.VARIANTS[name], 1) for name in ("memory unknown", "Matchyard")
    )
    assert ours["first failures"] == ours["later kills"] == 0 < unknown["later kills"]
    assert ours["later seconds"] < unknown["later seconds"]


def test_bots_on_demand_cost_less_than_a_large_fleet_and_wait_less_than_a_small_one():
    small, large, ours = (
        bursty_day.measure(name, 1, hours=3) for name in ("fixed, 4", "fixed, 24", "0 to 24, idle 10m")
    )
    assert (small["bot-hours"], large["bot-hours"]) == pytest.approx((4 * 3, 24 * 3))
    assert ours["bot-hours"] < large["bot-hours"] / 3
    assert large["large build"] < ours["large build"] < small["large build"] / 2


@pytest.mark.slow
def test_the_policies_beat_first_fit():
    fleet = next(iter(policy.FLEETS))
    ours, first_fit = policy.measure(fleet, [], 1), policy.measure(fleet, policy.POLICIES, 1)
    assert [figure for figure in ours if ours[figure] >= first_fit[figure]] == []


@pytest.mark.slow
def test_a_backlog_can_be_watched_over_other_connections_beside_the_release():
    shape = {"backlog": 150, "is_apart": True, "bots": 2, "clients": 2}
    contenders = {"ours": (servers.matchyard, shape), "release": (partial(servers.matchyard, is_release=True), shape)}
    rates = asyncio.run(scheduling.close_race(contenders, 4))
    assert rates.keys() == contenders.keys() and min(rates.values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cached", "execute"])
def test_the_small_calls_are_charged_to_the_server_and_to_the_bot(name):
    need_bwrap()
    scenario = small_calls.SCENARIOS[name]
    scenario = scenario._replace(actions_per_turn=scenario.actions_per_turn // 5, width=4)
    ms = asyncio.run(small_calls.race(scenario, ["grpcio"], 1))["grpcio"]
    assert ms["server"] > 0
    assert (ms["bot"] > 0) == (name == "execute")

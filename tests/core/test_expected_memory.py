"""Packing by what earlier runs used, and running again after the kernel's kill."""

import pytest

from matchyard.common.limits import GIB, MIB
from matchyard.scheduler.core.matching.memory_steps import STEPS
from matchyard.scheduler.core.model import Availability, Hold, LeaseState, Outcome, Reason, Report, State, Usage
from matchyard.scheduler.core.placement import run_history
from tests.core.rig import Rig, where

EIGHT = "resources:memory=8GiB"


def end(rig, job, peak, exit_code=0, killer=""):
    usage = Usage(1.0, int(peak), killer)
    rig.poll(job.lease.bot, Report(job.lease.id, LeaseState.COMPLETED, Outcome(exit_code=exit_code), usage=usage))


def kill(rig, job, peak):
    end(rig, job, peak, 137, "kernel")


def teach(rig, target, peak, **fields):
    end(rig, rig.execute(target=target, **fields), peak)


def running(jobs):
    return [job for job in jobs if job.lease]


@pytest.fixture
def rig():
    rig = Rig()
    rig.bot("a", EIGHT, slots=8)
    return rig


def test_eight_links_that_each_need_half_of_a_bot_run_two_at_a_time(rig):
    first = [rig.execute(target=f"//link{i}") for i in range(8)]
    assert len(running(first)) == 8
    for i, job in enumerate(first):
        end(rig, job, 3.9 * GIB - i * MIB)
    links = [rig.execute(target=f"//link{i}") for i in range(8)]
    assert "too little memory is free for the 4 GiB that earlier runs suggest" in rig.why(links[-1])
    for left in range(8, 0, -1):
        assert len(running(links)) == min(left, 2)
        end(rig, running(links)[0], 3.9 * GIB)
    assert not any(rig.core.fleet.bots["a"].used.values())


@pytest.mark.parametrize("other", [{"target": "//b"}, {"mnemonic": "CppCompile"}, {"instance": "other"}])
def test_an_estimate_belongs_to_one_target_mnemonic_and_instance(rig, other):
    link = {"target": "//a", "mnemonic": "CppLink"}
    teach(rig, peak=5 * GIB, **link)
    assert len(running([rig.execute(**link | other) for _ in range(3)])) == 3
    assert len(running([rig.execute(**link) for _ in range(3)])) == 1


@pytest.mark.parametrize("needs", ["resources:memory=1GiB", "EstimatedMemory=1GB", "min-mem=1073741824"])
def test_what_a_job_states_overrules_the_estimate(rig, needs):
    teach(rig, "//a", 5 * GIB)
    assert len(running([rig.execute(needs, target="//a") for _ in range(8)])) == 8


def test_estimates_and_stated_amounts_share_the_bots_memory(rig):
    teach(rig, "//a", 5 * GIB)
    expected, stated = rig.execute(target="//a"), rig.execute("resources:memory=3GiB")
    assert not stated.lease
    late = rig.execute(target="//a")
    end(rig, expected, 5 * GIB)
    assert (where(stated), where(late)) == ("a", None)


def test_an_estimate_above_every_bot_takes_a_whole_one(rig):
    teach(rig, "//a", 100 * GIB)
    unknown, huge = rig.execute(), rig.execute(target="//a")
    rig.advance(120)
    assert huge.reason == Reason.WaitingForScheduling
    assert "needs a whole bot for the 128 GiB" in rig.why(huge)
    late = rig.execute()
    rig.finish(unknown)
    assert (where(huge), where(late)) == ("a", None)
    assert huge.demand == rig.demand()
    end(rig, huge, GIB)
    assert late.lease


@pytest.mark.parametrize("properties", ["", "resources:memory=32"])
def test_an_estimate_asks_nothing_of_a_bot_that_does_not_count_bytes(properties):
    rig = Rig()
    rig.bot("a", properties, slots=3)
    teach(rig, "//a", 5 * GIB)
    assert len(running([rig.execute(target="//a") for _ in range(3)])) == 3


def test_a_job_waits_for_a_bot_that_is_large_enough_only_while_one_is_in_service(rig):
    teach(rig, "//a", 20 * GIB)
    large = rig.bot("large", "resources:memory=32GiB", slots=8)
    rig.advance(6)
    first, second, third = (rig.execute(target="//a") for _ in range(3))
    assert (where(first), where(second)) == ("large", None)
    assert "1 fits but has less memory than the 24 GiB that earlier runs suggest" in rig.why(second)
    rig.hold(large, Hold(Availability.DRAINING))
    rig.advance(6)
    assert (where(second), where(third)) == ("a", None)
    rig.hold(large, None)
    rig.advance(6)
    rig.finish(second)
    assert not third.lease


def test_rounding_up_makes_no_bot_too_small():
    rig = Rig()
    rig.bot("large", "resources:memory=64GiB")
    teach(rig, "//a", 9 * GIB)
    rig.bot("small", "resources:memory=10GiB")
    assert {where(rig.execute(target="//a")) for _ in range(2)} == {"large", "small"}


def test_small_actions_pass_a_waiting_link_only_if_they_cannot_delay_it(rig):
    for target, peak in {"//link": 5 * GIB, "//small": 200 * MIB, "//medium": GIB}.items():
        teach(rig, target, peak)
    first, second = rig.execute(target="//link"), rig.execute(target="//link")
    small, medium = rig.execute(target="//small"), rig.execute(target="//medium")
    assert running([first, second, small, medium]) == [first, small]
    end(rig, first, 5 * GIB)
    assert running([second, medium]) == [second, medium]


def test_an_estimate_rises_at_once_and_falls_only_with_successes(rig):
    def expected():
        return rig.core.placement.run_history.expected_memory_bytes(rig.new(target="//a"))

    teach(rig, "//a", GIB)
    teach(rig, "//a", 5 * GIB)
    end(rig, rig.execute(target="//a"), MIB, exit_code=1)
    rig.finish(rig.execute(target="//a"))
    assert expected() == 5 * GIB
    teach(rig, "//a", GIB)
    assert expected() == 4 * GIB


def test_many_different_estimates_make_few_shapes(rig):
    for i in range(500):
        teach(rig, f"//t{i}", 10 * MIB * (i + 1))
    for i in range(500):
        rig.execute(target=f"//t{i}")
    assert len(rig.core.fleet.shapes) == 1 + STEPS.index(6 * GIB) + 1 == 14


def test_after_the_kernels_kill_an_action_gets_twice_the_room_and_then_the_whole_bot(rig):
    job = rig.execute(target="//a")
    kill(rig, job, GIB)
    kill(rig, job, 1.5 * GIB)
    assert [attempt.expected_memory for attempt in job.attempts] == [0, 2 * GIB, 8 * GIB]
    assert not rig.execute().lease
    end(rig, job, 3 * GIB)
    assert (job.state, job.attempts_counted) == (State.COMPLETED, 3)
    assert job.attempts[0].cause == "killed by the kernel, because the bot ran out of memory"
    assert not any(attempt.launch_failed for attempt in job.attempts)
    assert rig.execute(target="//a").attempts[0].expected_memory == 3 * GIB


def test_eight_unknown_links_all_get_through_their_first_build(rig):
    links = [rig.execute() for _ in range(8)]
    while started := running(links):
        for job in started:
            if len(started) > 2:
                kill(rig, job, 8 * GIB / len(started))
            else:
                end(rig, job, 4 * GIB)
    assert {job.state for job in links} == {State.COMPLETED}


def test_the_last_kill_is_the_actions_result(rig):
    job = rig.execute()
    for _ in range(3):
        kill(rig, job, GIB)
    assert (job.reason, job.outcome.code, job.outcome.exit_code) == (Reason.NonZeroExitCode, 0, 137)


def test_an_action_that_had_a_whole_bot_runs_again_only_on_a_larger_one(rig):
    teach(rig, "//a", 7 * GIB)
    hopeless, lucky = rig.execute(target="//a"), rig.execute(target="//a")
    kill(rig, hopeless, 7.9 * GIB)
    assert (hopeless.state, len(hopeless.attempts)) == (State.FAILED, 1)
    rig.bot("large", "resources:memory=32GiB")
    kill(rig, lucky, 7.9 * GIB)
    assert where(lucky) == "large"


def test_other_kills_are_final(rig):
    submitted, stated, capped, plain = (
        rig.submit(),
        *(rig.execute("resources:memory=1GiB") for _ in "ab"),
        rig.execute(),
    )
    kill(rig, submitted, GIB)
    kill(rig, stated, GIB)
    end(rig, capped, GIB, 137, "bot")
    end(rig, plain, GIB, 137)
    assert {(job.state, len(job.attempts)) for job in (submitted, stated, capped, plain)} == {(State.FAILED, 1)}
    assert capped.attempts[0].cause == "killed for using more than its 1 GiB of memory"


def test_only_a_change_that_matters_is_stored(rig):
    def is_stored(peak, seconds=0):
        job = rig.execute(target="//a")
        rig.advance(seconds)
        end(rig, job, peak)
        return bool(rig.effects.estimates)

    assert [is_stored(MIB), is_stored(800 * MIB), is_stored(900 * MIB)] == [False, True, False]
    assert [is_stored(900 * MIB, seconds) for seconds in (10, 11, 20)] == [True, False, True]


def test_the_oldest_estimates_are_deleted_but_small_ones_do_not_push_out_large_ones(rig, monkeypatch):
    monkeypatch.setattr(run_history, "TARGETS_REMEMBERED_MAX", 3)
    stored = {}
    for target, peak in [("//link", 2 * GIB), *((f"//c{i}", 100 * MIB) for i in range(6))]:
        teach(rig, target, peak)
        stored |= rig.effects.estimates
    assert [target for (_, target, _), estimate in stored.items() if estimate] == ["//link", "//c3", "//c4", "//c5"]

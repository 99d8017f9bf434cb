"""The benchmarks still run. The policies' figures are in virtual time, so they can be checked too."""

from benchmarks import core, policy


def test_the_core_benchmark_keeps_its_farms_steady():
    for size in (core.Size(1000, 100, stuck=9, has_records=True), core.Size(0, 100)):
        farm = core.Farm(size)
        farm.submit(size.jobs)
        queued = farm.core.queue.size
        assert farm.seconds_per_decision() > 0
        assert farm.core.queue.size == queued >= size.jobs


def test_the_policies_beat_first_fit():
    fleet = next(iter(policy.FLEETS))
    ours, first_fit = policy.measure(fleet, [], 1), policy.measure(fleet, policy.POLICIES, 1)
    assert [figure for figure in ours if ours[figure] >= first_fit[figure]] == []

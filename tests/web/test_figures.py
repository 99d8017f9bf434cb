"""The arithmetic behind charts and timelines."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from matchyard.protos import fleet_pb2, jobs_pb2
from matchyard.protos.job_phases import spans_of, totals
from matchyard.scheduler.web.pages.charts import charts, hit_rate
from matchyard.scheduler.web.pages.timeline import lay_out
from matchyard.scheduler.web.samples import POINTS, Samples


def test_samples_cover_a_day_in_bounded_memory():
    samples, end = Samples(), 2 * 86400
    for now in range(0, end, 8):
        samples.add(now, fleet_pb2.Overview(queued=now % 16, cache_hits=3 * now, leases=now))
    assert all(len(points) == POINTS for points in samples.points.values())
    day = samples.within("24h", end)
    assert day[0].at == end - 86400
    assert {point.queued / point.samples for point in day} == {4}
    assert hit_rate(day) == 75


def test_a_takeover_s_fresh_counts_are_not_a_negative_rate():
    samples = Samples()
    for now, hits, leases in [(0, 900, 500), (2, 901, 500), (4, 0, 0), (6, 0, 3)]:
        samples.add(now, fleet_pb2.Overview(cache_hits=hits, leases=leases))
    assert hit_rate(samples.within("10m", 6)) == 25


def test_a_chart_is_scaled_and_shows_an_outage_as_a_gap():
    samples = Samples()
    for now, queued in [(0, 0), (2, 10), (98, 20), (100, 15)]:
        samples.add(now, fleet_pb2.Overview(queued=queued))
    drawn = charts(samples.within("10m", 100), "10m", 100)
    assert (drawn["queued"].line, drawn["queued"].top) == ("M0 100L2 50h0M98 0L100 25h0", "20")
    assert drawn["hits"].line == drawn["utilisation"].line == ""


def phases(job):
    return {phase: seconds for phase, seconds in totals(spans_of(job)).items() if seconds}


def test_phases_hold_whatever_the_bot_s_clock_says():
    attempts = [{"bot": "a", "started_at": 101, "ended_at": 131}, {"bot": "b", "started_at": 133, "ended_at": 143}]
    job = jobs_pb2.Job(submitted_at=100, ended_at=143, state=jobs_pb2.COMPLETED, attempts=attempts)
    timings = job.result.execution_metadata
    timings.worker_start_timestamp.seconds = 5000
    timings.execution_start_timestamp.seconds = 5002
    timings.execution_completed_timestamp.seconds = 5009
    assert phases(job) == {"queued": 3, "fetch": 2, "run": 7, "upload": 1, "lost": 30}
    timings.execution_completed_timestamp.seconds = 9999
    assert phases(job) == {"queued": 3, "fetch": 2, "run": 8, "lost": 30}


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 20)), min_size=1), st.sampled_from([0.001, 1, 1e5]))
def test_a_bot_has_as_many_lanes_as_it_ran_jobs_at_once(runs, unit):
    times = [(start * unit, (start + length) * unit) for start, length in runs]
    attempts = [{"bot": "a", "started_at": start, "ended_at": end} for start, end in times]
    jobs = [jobs_pb2.Job(state=jobs_pb2.COMPLETED, ended_at=one["ended_at"], attempts=[one]) for one in attempts]
    timeline = lay_out(jobs, 1e9)
    lanes = timeline.lanes["a"]
    assert sum(map(len, lanes)) == len(jobs)
    assert all(one.spans[-1].end <= other.spans[0].start for lane in lanes for one, other in pairwise(lane))
    assert len(lanes) == max(sum(start <= at < end for start, end in times) for at, _ in times)
    assert 2 <= len(timeline.ticks) <= 7 and timeline.ticks[-1] < timeline.seconds

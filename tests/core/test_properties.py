"""The indexed matcher against the naive one, and explanations against placement."""

from collections import Counter
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from matchyard.scheduler.core.explain import Verdict, verdicts
from matchyard.scheduler.core.matching.refusals import assign_devices
from matchyard.scheduler.core.model import Availability, Hold, Reason, Reservation
from tests.core import naive
from tests.core.rig import Rig, offer, where

WORDS = {
    "os": ["linux", "Darwin", "macos"],
    "OSFamily": ["Linux", "macos"],
    "isa": ["amd64", "arm64"],
    "ISA": ["x86-64", "aarch64"],
    "Arch": ["x86_64", "ARM64"],
    "gpu": ["a100", "A100", "t4"],
    "pool": ["ci", "lab"],
    "xcode": ["15", "15.0", "15.2", "15.10"],
    "disk": ["2GB", "2GiB", "2048MiB", "1.5GiB", "3"],
}
IDS = ["b0", "b1", "b2", "b3"]
DEVICE_WORDS = {"model": ["pixel", "galaxy"], "api": ["33", "34"]}
HANDLES = ["d0", "d1", "d2", "d3"]


def spellings(words):
    """Every way to use those words in a need."""
    needs = []
    for key, values in words.items():
        forms = ["*", *(sign + value for value in values for sign in ("", "", "!", "="))]
        forms += [a + sign + b for a, b in pairwise(values) for sign in "|&"]
        if values[0][0].isdigit():
            forms += [sign + value for value in values for sign in (">=", "<=", ">", "<")]
        needs.append(st.tuples(st.just(key), st.sampled_from(forms)))
    return st.one_of(needs)


def offered(words, *more):
    return [*((key, value) for key, values in words.items() for value in values), *more]


host_needs = spellings(WORDS | {"id": IDS}) | st.sampled_from(
    [
        ("network", "on"),
        ("network", "off"),
        ("recycle-runner", "a|b&"),
        ("container-image", "a|b"),
        ("container-image", "a"),
    ]
)
device_needs = st.builds(
    lambda label, need: (f"device:{label}:{need[0]}", need[1]),
    st.sampled_from("pqr"),
    spellings(DEVICE_WORDS | {"id": HANDLES}),
)
cpus = st.lists(st.tuples(st.just("resources:cpu"), st.sampled_from(["0.5", "1", "2", "4"])), max_size=1)
needs = st.builds(
    lambda host, cpu, devices: host + cpu + devices,
    st.lists(host_needs, max_size=3),
    cpus,
    st.just([]) | st.lists(device_needs, max_size=3),
)
HOST_PAIRS = offered(WORDS, ("network", "off"), ("gpu", "*"), ("xcode", "*"), ("container-image", "a|b"))
hosts = st.builds(list.__add__, st.lists(st.sampled_from(HOST_PAIRS), min_size=2, max_size=12), cpus)
devices = st.dictionaries(st.sampled_from(HANDLES), st.lists(st.sampled_from(offered(DEVICE_WORDS)), max_size=3))
fleets = st.dictionaries(st.sampled_from(IDS), st.tuples(hosts, devices, st.integers(1, 3)), min_size=1)


def connect(rig, fleet):
    return [rig.bot(name, host, devices=attached, slots=slots) for name, (host, attached, slots) in fleet.items()]


@settings(max_examples=200)
@given(st.lists(st.tuples(fleets, st.lists(needs, min_size=2, max_size=5)), min_size=1, max_size=2))
def test_the_index_agrees_with_the_naive_matcher_as_bots_and_shapes_come_and_change(rounds):
    rig, known, asked = Rig(), {}, []
    for fleet, more in rounds:
        connect(rig, fleet)
        known |= fleet
        asked += more
        for need in asked:
            expected = {name for name, (host, attached, _) in known.items() if naive.fits(need, name, host, attached)}
            shape = rig.core.fleet.shape(rig.demand(need), rig.now)
            assert {bot.id for bot in rig.core.fleet.able_bots(shape)} == expected
            job = rig.submit(need)
            assert where(job) in (expected or {None})
            assert (job.reason == Reason.NoMatchingBot) == (not expected)
            if expected:
                assert naive.is_assignment(need, known[where(job)][1], job.lease.devices)
            rig.cancel(job)


@settings(max_examples=200)
@given(st.lists(device_needs, min_size=2, max_size=5), devices)
def test_devices_are_assigned_whenever_any_assignment_exists(need, attached):
    handles = assign_devices(Rig().demand(need).needs, offer(devices=attached).devices.values())
    assert (handles is not None) == naive.fits(need, "b", [], attached)
    assert handles is None or naive.is_assignment(need, attached, handles)


jobs = st.fixed_dictionaries(
    {"needs": needs | cpus, "exclusive": st.sampled_from([False] * 4 + [True]), "priority": st.integers(-1, 0)}
)


@settings(max_examples=200)
@given(fleets, st.lists(jobs, min_size=3, max_size=8), st.sampled_from(["", "", "drain", "reserve"]))
def test_the_explanation_agrees_with_placement(fleet, submitted, held):
    rig = Rig()
    first = connect(rig, fleet)[0]
    if held == "drain":
        rig.hold(first, Hold(Availability.DRAINING))
    if held == "reserve":
        rig.core.holds.reserve(Reservation("r", rig.now + 9), [first.id], "olga", rig.now)
    rig.settle()
    for fields in submitted:
        job = rig.new(**fields)
        answers = verdicts(rig.core.fleet, rig.core.fleet.shape(job.demand, rig.now), job.priority)
        ready = {bot.id for refusal, bots, _ in answers for bot in bots if refusal is None}
        rig.submit_all([job])
        assert where(job) in (ready or {None})
        if not job.lease:
            counts = Counter()
            explanation = rig.core.jobs.waits.explain(job)
            for row in explanation.rows:
                counts[row.verdict] += row.count
            able = sum(naive.fits(fields["needs"], name, *bot[:2]) for name, bot in fleet.items())
            assert counts == Counter({Verdict.BUSY: able, Verdict.UNFIT: len(fleet) - able})
            assert explanation.summary.startswith(f"0 of {len(fleet)} bot")

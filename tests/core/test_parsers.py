"""Needs, offers, sizes and durations: any text gives a value or a clear refusal."""

import contextlib
import time
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matchyard.common.errors import BadRequest
from matchyard.common.moments import parse_moment
from matchyard.common.needs.comparisons import compares
from matchyard.common.needs.language import parse_needs
from matchyard.common.units import format_duration, format_size, parse_duration, parse_size
from tests.core.rig import VOCABULARY, Rig, where

texts = st.text(max_size=8) | st.lists(
    st.sampled_from([*"<>=!*|&. -a190\n٣", "GiB", "m", "h", "e9", "9" * 25]), max_size=5
).map("".join)
keys = st.sampled_from(["k", "os", "ISA", "id", "resources:cpu", "resources:", "device:a:k", "device:a", "network", ""])
pairs = st.lists(st.tuples(keys | texts, texts), max_size=4)


@given(pairs, pairs)
def test_any_needs_and_properties_are_refused_in_one_line_or_explained_in_one(needs, properties):
    rig = Rig()
    try:
        rig.bot("b", properties)
        line = rig.explain(needs).summary
    except BadRequest as error:
        line = str(error)
    assert len(line.splitlines()) == 1


@given(pairs, st.randoms())
def test_the_order_of_needs_does_not_matter(needs, random):
    def parse(listed):
        with contextlib.suppress(BadRequest):
            return parse_needs(listed, VOCABULARY)

    assert parse(needs) == parse(random.sample(needs, len(needs)))


@given(texts.filter(lambda text: text != "*"))
def test_a_leading_equals_sign_asks_for_exactly_the_rest(value):
    rig = Rig()
    rig.bot("other", [("k", value + "x")])
    job = rig.submit([("k", "=" + value)])
    rig.bot("exact", [("k", value)])
    assert where(job) == "exact"


versions = st.lists(st.integers(0, 12), min_size=1, max_size=4)


@given(versions, versions)
def test_versions_compare_part_by_part(one, other):
    a, b = (".".join(map(str, parts)) for parts in (one, other))
    x, y = (([*parts, 0, 0, 0])[:4] for parts in (one, other))
    assert [compares(a, sign, b) for sign in ("<", "<=", ">", ">=")] == [x < y, x <= y, x > y, x >= y]


SIZES = {"": 1, "B": 1, "KB": 10**3, "kB": 10**3, "KiB": 2**10, "MB": 10**6, "Mi": 2**20, "gib": 2**30, "TB": 10**12}


@given(st.integers(0, 10**6), st.sampled_from(list(SIZES)), st.sampled_from(["", " "]))
def test_sizes_are_exact(number, unit, space):
    assert parse_size(f"{number}{space}{unit}") == number * SIZES[unit]
    assert parse_size(f"{number}.5{space}{unit}") == (2 * number + 1) * SIZES[unit] // 2


@given(st.integers(0, 2**62))
def test_a_printed_size_reads_back_closely(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@given(st.integers(0, 400), st.integers(0, 99), st.integers(0, 99), st.integers(0, 99), st.integers(0, 999))
def test_durations_add_their_parts(d, h, m, s, ms):
    assert parse_duration(f"{d}d{h}h {m}m{s}s{ms}ms") == pytest.approx(((d * 24 + h) * 60 + m) * 60 + s + ms / 1000)
    assert parse_duration(str(s)) == s


@given(st.floats(0, 3e9))
def test_a_printed_duration_reads_back_closely(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.001)


@given(st.sampled_from([parse_size, parse_duration]), texts)
def test_any_text_is_a_bounded_number_or_refused(parse, text):
    with contextlib.suppress(BadRequest):
        assert 0 <= parse(text) < 2**63


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", " ", "-1", "1e3", "nan", "inf", "1.", "1,5", "٣", "5 parsecs", "9" * 20])
def test_what_is_neither_a_size_nor_a_duration(parse, text):
    with pytest.raises(BadRequest, match=r"size|duration"):
        parse(text)


def test_times_are_dates_epoch_seconds_or_durations_from_now():
    for text in ("2001-09-09T01:46:40", "2001-09-09T03:46:40+02:00", "1000000000", "20010909T014640"):
        assert parse_moment(text, zone=UTC).timestamp() == 10**9
    assert parse_moment("20310517", ahead=True) == parse_moment("2031-05-17")
    for text, ahead, seconds in (("2h", False, -7200), ("2h", True, 7200), ("now", False, 0)):
        assert parse_moment(text, ahead=ahead).timestamp() - time.time() == pytest.approx(seconds, abs=60)

"""The server's copy of running jobs' output."""

import pytest

from matchyard.scheduler.engine.state import live_logs as spool
from matchyard.scheduler.engine.state.live_logs import LiveLogs

OUT, ERR = 0, 1


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(spool, "STREAM_BYTES_MAX", 10)
    monkeypatch.setattr(spool, "TOTAL_BYTES_MAX", 20)


async def test_repeats_and_gaps_change_nothing_even_after_a_restart(tmp_path):
    await (await LiveLogs.open(tmp_path)).append("a", OUT, 0, b"abc")
    logs = await LiveLogs.open(tmp_path)
    for offset, data in [(0, b"ab"), (5, b"gap"), (1, b"bcde")]:
        assert await logs.append("a", OUT, offset, data)
    assert (await logs.read("a", OUT, 0), await logs.read("a", ERR, 0)) == (b"abcde", b"")


async def test_a_stream_keeps_its_start_and_the_stalest_gives_way(tmp_path):
    logs = await LiveLogs.open(tmp_path)
    await logs.append("a", OUT, 0, b"aaaa")
    assert not await logs.append("b", OUT, 0, b"0123456789-cut")
    assert await logs.read("b", OUT, 0) == b"0123456789"
    await logs.append("a", OUT, 4, b"aaaa")
    await logs.append("c", ERR, 0, b"cccc")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.out": b"a" * 8, "c.err": b"cccc"}

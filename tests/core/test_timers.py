import asyncio
from functools import partial

import pytest

from matchyard.common import timers


@pytest.fixture(autouse=True)
def short_deferral(monkeypatch):
    monkeypatch.setattr(timers, "DEFERRED_SECONDS_MAX", 0.02)


async def test_timers_fire_once_and_in_order_whether_or_not_they_are_deferred():
    loop, shared = asyncio.get_running_loop(), timers.Timers()
    for _ in range(2):
        fired, started = asyncio.Queue(), loop.time()
        for seconds in (0.01, 0.04, 0.08):
            shared.call_later(seconds, partial(fired.put_nowait, seconds))
        for seconds in (0.01, 0.04, 0.08):
            assert await fired.get() == seconds
            assert loop.time() - started > seconds - 0.002
        assert fired.empty()


async def test_a_timer_can_be_cancelled_before_and_after_the_loop_has_it():
    shared, fired, done = timers.Timers(), [], asyncio.Event()
    shared.call_later(0.03, lambda: late.cancel())
    early, late = (shared.call_later(0.05, partial(fired.append, name)) for name in ("early", "late"))
    shared.call_later(0.08, done.set)
    early.cancel()
    await done.wait()
    assert not fired
    assert (early.handle, late.handle.cancelled()) == (None, True)

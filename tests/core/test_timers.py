import asyncio
from functools import partial

import pytest

from matchyard.common import timers
from matchyard.common.tasks import wait_for_all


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


async def test_a_wait_for_tasks_ends_with_the_last_of_them_even_if_one_fails():
    async def fail():
        raise ValueError

    tasks = [asyncio.create_task(work) for work in (fail(), asyncio.sleep(0.01), asyncio.sleep(0))]
    async with asyncio.timeout(60):
        for _ in range(2):
            await wait_for_all(tasks, timers.Timers(), 3600)
            assert all(task.done() for task in tasks)
    assert isinstance(tasks[0].exception(), ValueError)


async def test_a_wait_for_tasks_that_runs_out_or_is_cancelled_leaves_them_running():
    go_on = asyncio.Event()
    slow, shared = asyncio.create_task(go_on.wait()), timers.Timers()
    await wait_for_all([asyncio.create_task(asyncio.sleep(0)), slow], shared, 0.03)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(wait_for_all([slow], shared, 3600), 0.01)
    assert not slow.done()
    go_on.set()
    assert await slow

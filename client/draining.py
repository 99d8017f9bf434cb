"""Waits until drained bots, or one device of each, have finished their jobs."""

import time
from collections.abc import Callable, Iterable

from ..common.errors import NotReady, TimedOut
from ..common.text import clip, count
from .durations import Duration, deadline_after
from .values import Bot

CHECKED_EVERY_SECONDS = 0.5
JOBS_NAMED_MAX = 10


def wait_drained(
    look_up: Callable[[], list[Bot]], device: str, timeout: Duration | None, on_progress: Callable[[str], object]
) -> list[Bot]:
    ends_at = deadline_after(timeout)
    jobs: set[int] = set()
    while True:
        bots, before = look_up(), jobs
        jobs = {job_id for bot in bots for job_id in _jobs_left(bot, device, before)}
        if not jobs:
            return bots
        if jobs != before:
            on_progress(f"waiting for {_named(jobs)}")
        left = CHECKED_EVERY_SECONDS if ends_at is None else ends_at - time.monotonic()
        if left <= 0:
            raise TimedOut(f"gave up waiting for {_named(jobs)}: the drain stays in force")
        time.sleep(min(left, CHECKED_EVERY_SECONDS))


def _jobs_left(bot: Bot, handle: str, before: set[int]) -> Iterable[int]:
    devices = [device for device in bot.devices if device.handle == handle]
    if any(one.state.takes_work for one in (devices if handle else [bot])):
        what = f"{clip(handle)} on {clip(bot.id)}" if handle else clip(bot.id)
        raise NotReady(f"{what} is in service, so it may get more jobs: drain it again")
    if not handle:
        return bot.job_ids
    # A job keeps its device while that is away for a reboot.
    return before.intersection(bot.job_ids).union(device.job_id for device in devices if device.job_id)


def _named(jobs: set[int]) -> str:
    more = ", …" if len(jobs) > JOBS_NAMED_MAX else ""
    return f"{count(len(jobs), 'job')} ({', '.join(map(str, sorted(jobs)[:JOBS_NAMED_MAX]))}{more})"

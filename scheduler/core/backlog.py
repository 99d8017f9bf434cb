"""Spreads out work that touches many jobs, such as releasing all the dependents of one.

A piece of work is a generator. Each `now = yield` starts a step that deals with one job, and anything may have happened
since the step before. A `settle` takes the first steps of new work, so a small piece is done at once. The rest waits.
The backlog is not stored: after a restart, `Links.catch_up` works out from the jobs what was left to do.
"""

from collections import deque
from collections.abc import Generator

Work = Generator[None, float, None]


class Backlog:
    def __init__(self) -> None:
        self.urgent: deque[Work] = deque()  # No job may start until these are done.
        self.new: deque[Work] = deque()
        self._waiting: deque[Work] = deque()

    def __bool__(self) -> bool:
        return bool(self.urgent or self.new or self._waiting)

    def __contains__(self, work: Work) -> bool:
        return work in self._waiting or work in self.new or work in self.urgent

    def add(self, work: Work, *, is_urgent: bool = False) -> None:
        if next(work, "it has no steps") is None:
            (self.urgent if is_urgent else self.new).append(work)

    def start(self, now: float, steps_max: int) -> int:
        """Takes steps of the new work, in order, and leaves the rest waiting. Returns how many steps are left over."""
        while steps_max and (pieces := self.urgent or self.new):
            steps_max -= 1
            _step(pieces, now)
        self._waiting += self.new
        self.new.clear()
        return steps_max

    def go_on(self, now: float, steps_max: int) -> None:
        """Takes steps of the waiting pieces in turn, so that a short one does not wait for a long one."""
        for _ in range(steps_max):
            if pieces := self.urgent or self._waiting:
                _step(pieces, now)
        self._waiting.rotate(-1)


def _step(pieces: deque[Work], now: float) -> None:
    work = pieces.popleft()
    try:
        work.send(now)
    except StopIteration:
        return
    pieces.appendleft(work)

"""Commits changes in groups. All that changed during one commit goes into the next, as one appended row.

Indexing is the costly part of a write, so it waits: entries are folded into the tables once a second,
or when a query needs them. A short job is thus indexed once, not once for each change.

A write that fails ends the journal. Memory is then ahead of the database, so the engine starts again from what is
stored, as it would after a kill. That also settles whether a commit whose reply was lost took place.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from ...common.errors import Exhausted, MatchyardError, Unavailable
from ...common.limits import KIB
from ...storage.server import CachedResults
from . import folding
from .connections import Database

FOLD_AFTER_SECONDS = 1.0
FOLDED_BYTES_PER_STEP = 512 * KIB
# Waking the writer costs more than the write. So while urgent commits come at least this often, a change that can wait
# goes with the next of them.
RIDE_SECONDS = 0.05
# One action has at most two callers waiting for a commit, its client and its bot. More than that shows a busy server.
BUSY_WAITERS_MIN = 3
_UNKNOWN = "; it is not known whether this request took effect"


class Deposed(Unavailable):
    """This process no longer has the right to schedule. Unlike other outages, waiting does not bring it back."""


@dataclass(slots=True)
class Commit:
    """Serialized journal entries, and the results in them that go into the action cache, by key."""

    entries: list[bytes] = field(default_factory=list)
    cached: dict[bytes, bytes] = field(default_factory=dict)


class _Waiters(list["asyncio.Future[None]"]):
    """Each caller gets a future of its own, so that one who leaves disturbs no other."""

    def add(self) -> "asyncio.Future[None]":
        self.append(future := asyncio.get_running_loop().create_future())
        return future

    def wake(self, error: MatchyardError | None = None) -> None:
        for future in self:
            if future.done():
                continue
            if error:
                future.set_exception(type(error)(str(error)))
            else:
                future.set_result(None)
        self.clear()


class Journal:
    def __init__(
        self, database: Database, results: CachedResults, take_commit: Callable[[], Commit], gather_seconds: float
    ) -> None:
        """`take_commit` gives all that has changed since it was last called.

        A busy server pauses for `gather_seconds` after a commit, so that more changes share the next.
        """
        self._gather_seconds = gather_seconds
        # After this `time.monotonic`, another replica may be scheduling, so even what is stored may be stale.
        self.trusted_until = math.inf
        self._failure: MatchyardError | None = None
        self._ended_by: BaseException | None = None
        self._writing_since = math.inf
        self._results = results
        self._database = database
        self._take_commit = take_commit
        self._has_changes = self._is_urgent = False
        self._urgent_at = -math.inf
        self._ride: asyncio.TimerHandle | None = None
        self._has_work = asyncio.Event()
        self._number = 0
        self._unfolded: list[bytes] = []
        self._is_fold_due = self._is_committing = False
        self._for_next, self._for_current, self._for_fold = _Waiters(), _Waiters(), _Waiters()

    def note_changes(self) -> None:
        """There is something for `take_commit` to give."""
        self._has_changes = self._is_urgent = True
        self._has_work.set()

    def note_changes_that_can_wait(self) -> None:
        """Nobody needs these at once. They are committed with the next others, or when `committed` is in a hurry."""
        if not self._has_changes:
            self._has_changes, loop = True, asyncio.get_running_loop()
            if (seconds := self._urgent_at + RIDE_SECONDS - loop.time()) > 0:
                self._ride = loop.call_later(seconds, self._has_work.set)
            else:
                self._has_work.set()

    @property
    def failure(self) -> MatchyardError | None:
        """Why nothing can be promised just now."""
        if not self._failure and time.monotonic() > self.trusted_until:
            return Unavailable("this replica cannot confirm that it still schedules: try again")
        return self._failure

    @property
    def has_ended(self) -> bool:
        return self._ended_by is not None

    def check(self) -> None:
        """Call this before a change. It raises while the change could not be stored."""
        if (self._failure or time.monotonic() > self.trusted_until) and (failure := self.failure):
            raise type(failure)(str(failure))

    async def committed(self, can_wait: bool = False) -> None:
        """Returns once every change so far would survive a kill."""
        self.check()
        if self._has_changes:
            if not can_wait:
                self._has_work.set()
            await self._for_next.add()
        elif self._is_committing:
            await self._for_current.add()

    async def folded(self) -> None:
        """Returns once the tables show every change so far."""
        await self.committed()
        if self._unfolded:
            self._call_for_fold()
            await self._for_fold.add()

    async def run(self) -> None:
        """Commits and folds until it is cancelled, a write fails or `end` is called. It raises the cause."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            if self._ended_by:
                raise self._ended_by
            is_busy = len(self._for_next) >= BUSY_WAITERS_MIN
            if self._has_changes:
                await self._commit()
            if self._is_fold_due:
                await self._fold()
            elif is_busy and self._gather_seconds:
                await asyncio.sleep(self._gather_seconds)

    def end(self, cause: BaseException, refusal: MatchyardError) -> None:
        """Commits nothing more, and gives callers `refusal`. A commit that is under way still gets its answer."""
        self._ended_by, self._failure = self._ended_by or cause, refusal
        self._for_next.wake(refusal)
        self._for_fold.wake(refusal)
        self._has_work.set()

    def close(self, refusal: MatchyardError) -> None:
        """Call this once `run` is over."""
        self._results.note_folded()
        self.end(refusal, refusal)
        self._for_current.wake(type(refusal)(f"{refusal}{_UNKNOWN}"))

    def note_if_stalled(self, seconds: float) -> None:
        """Refuses callers for as long as a write that has already taken this long goes on."""
        if not self._failure and time.monotonic() - self._writing_since > seconds:
            self._failure = Unavailable(f"the server's database has not finished a write in {seconds:g} seconds")
            for waiters in (self._for_next, self._for_current, self._for_fold):
                waiters.wake(Unavailable(f"{self._failure}{_UNKNOWN}"))

    async def _commit(self) -> None:
        commit = self._take_commit()
        encoded = commit.entries
        if self._is_urgent:
            self._is_urgent, self._urgent_at = False, asyncio.get_running_loop().time()
        if self._ride:
            self._ride.cancel()
        self._has_changes, self._is_committing, self._ride = False, True, None
        self._for_current, self._for_next = self._for_next, self._for_current
        first = self._number + 1
        self._number += len(encoded)
        if len(encoded) == 1:
            await self._write(self._database.append(first, encoded[0]))
        else:
            await self._write(self._database.write(partial(folding.append_all, first, encoded)))
        self._is_committing = False
        if commit.cached:
            self._results.note_journalled(commit.cached)
        if not self._unfolded:
            asyncio.get_running_loop().call_later(FOLD_AFTER_SECONDS, self._call_for_fold)
        self._unfolded += encoded
        self._for_current.wake()

    def _call_for_fold(self) -> None:
        self._is_fold_due = True
        self._has_work.set()

    async def _fold(self) -> None:
        """Folds in steps, and commits in between. The last step also takes what those commits have added."""
        left = len(self._unfolded)
        while self._unfolded:
            sizes = accumulate(map(len, self._unfolded[: left - 1]))
            count = next((count for count, size in enumerate(sizes, 1) if size > FOLDED_BYTES_PER_STEP), None)
            entries, rest = self._unfolded[:count], self._unfolded[count:] if count else []
            step = partial(folding.fold, entries=entries, last_number=self._number - len(rest))
            await self._write(self._database.write(step))
            self._unfolded, left = rest, left - len(entries)
            if rest and self._has_changes and not self._ended_by:
                await self._commit()
        self._is_fold_due = False
        self._results.note_folded()
        self._for_fold.wake()

    async def _write(self, write: Awaitable[Any]) -> None:
        self._writing_since = time.monotonic()
        try:
            await write
        except Exhausted as error:
            # A database that reports a full disk has stored nothing. Callers try again only after UNAVAILABLE.
            self.end(error, refusal := Unavailable(str(error)))
            self._for_current.wake(refusal)
            raise
        finally:
            self._writing_since = math.inf
        if not self._ended_by:
            self._failure = None

    async def drain(self) -> None:
        """Commits and folds all that is pending, before a clean stop."""
        with contextlib.suppress(MatchyardError):
            await self.folded()

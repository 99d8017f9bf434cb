"""Keeps the jobs of a rollout in order. They take turns, and the wire calls such a group a line.

Each waits for the turn before it, by `after_any`. That alone would let it jump the earlier turns when the one before
is cancelled. Waiting for all of them instead would take a dependency for every pair of jobs.
"""

from collections import OrderedDict

from ..model import Job


class RolloutOrder:
    def __init__(self) -> None:
        # Unlike a dict, an OrderedDict finds its first member at once however many have left.
        self._members: dict[tuple[int, int], OrderedDict[int, None]] = {}

    def join(self, job: Job) -> None:
        """Jobs have to join in order of id."""
        self._members.setdefault((job.batch_id, job.rollout), OrderedDict())[job.id] = None

    def leave(self, job: Job) -> None:
        members = self._members[job.batch_id, job.rollout]
        del members[job.id]
        if not members:
            del self._members[job.batch_id, job.rollout]

    def ahead_of(self, job: Job) -> int:
        """The id of an unfinished job of an earlier turn, or 0."""
        if not job.rollout:
            return 0
        first = next(iter(self._members[job.batch_id, job.rollout]))
        return first if first <= max(job.after_any, default=0) else 0

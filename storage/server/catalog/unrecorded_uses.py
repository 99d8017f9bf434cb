"""Holds the times at which blobs were used, until the disk catalog writes them to its tables."""

from collections.abc import Collection, Mapping, Sequence

from ...digests import Digest
from .interface import now

# Merging this many takes about a millisecond.
_UNMERGED_MAX = 10_000
# So many gain nothing by waiting, and keeping their objects would bring on a garbage collection.
_MERGED_AT_ONCE_MIN = 1000


class UnrecordedUses:
    """A use is only appended to a list at first. It costs far less to merge many together than each as it comes."""

    def __init__(self) -> None:
        self._kept_until: dict[Digest, int] = {}
        self._latest: dict[Digest, int] = {}
        self._unmerged: list[tuple[list[Digest], int]] = []
        self._room = _UNMERGED_MAX

    def note(self, digests: Collection[Digest], keep_seconds: float = 0) -> None:
        if not digests:
            return
        self._unmerged.append((list(digests), at := now()))
        if keep_seconds:
            self._kept_until.update(dict.fromkeys(digests, at + int(keep_seconds * 1e6)))
        self._room -= len(digests)
        if self._room < 0 or len(digests) >= _MERGED_AT_ONCE_MIN:
            self.latest()

    def latest(self) -> Mapping[Digest, int]:
        """Returns the time of each blob's last use so far."""
        for digests, at in self._unmerged:
            self._latest.update(dict.fromkeys(digests, at))
        self._unmerged, self._room = [], _UNMERGED_MAX
        return self._latest

    def take(self, digests: Sequence[Digest]) -> tuple[dict[Digest, int], dict[Digest, int]]:
        """Removes and returns when these blobs were last used, and until when they are kept."""
        self.latest()
        used = {digest: self._latest.pop(digest) for digest in digests if digest in self._latest}
        return used, {digest: self._kept_until.pop(digest) for digest in digests if digest in self._kept_until}

    def put_back(self, used: dict[Digest, int], kept_until: dict[Digest, int]) -> None:
        """Undoes `take`. A time that has been noted since then stays."""
        self._latest, self._kept_until = used | self._latest, kept_until | self._kept_until

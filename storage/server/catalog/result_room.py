"""The room beyond the store's limit that only the results of finished commands may use, and only for a while."""

import enum
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable

from ...digests import Digest

# A blob stays this long, so that its bot can report it and a client can fetch it.
STAY_SECONDS = 120.0
# It may have to go this soon, if other results need the room.
STAY_SECONDS_MIN = 10.0


class Purpose(enum.IntEnum):
    """What an upload is for."""

    ORDINARY = 0
    RESULT = 1
    # Some of this result has been evicted already.
    RESENT_RESULT = 2


# Finding out costs a little, so the storage asks only when it is short of room.
PurposeOf = Callable[[], Purpose]


def ordinary() -> Purpose:
    return Purpose.ORDINARY


class ResultRoom:
    """The blobs in here are not evicted, and do not count towards the store's limit. Afterwards they are as others."""

    def __init__(self, blob_overhead_bytes: int) -> None:
        self.size = 0
        self._overhead = blob_overhead_bytes
        self._entered_at: OrderedDict[Digest, float] = OrderedDict()

    def __contains__(self, digest: Digest) -> bool:
        return digest in self._entered_at

    def enter(self, digests: Collection[Digest], bytes_max: int) -> list[Digest] | None:
        """Takes in all of the blobs or none. Returns those that are new to it, or None if they do not fit."""
        new = [digest for digest in digests if digest not in self._entered_at]
        size = sum(digest.size + self._overhead for digest in new)
        self._expire(STAY_SECONDS_MIN, bytes_max - size)
        if self.size + size > bytes_max:
            return None
        self._entered_at.update(dict.fromkeys(new, time.monotonic()))
        self.size += size
        return new

    def leave(self, digests: Iterable[Digest]) -> None:
        for digest in digests:
            if self._entered_at.pop(digest, None) is not None:
                self.size -= digest.size + self._overhead

    def expire(self) -> None:
        self._expire(STAY_SECONDS, 0)

    def _expire(self, seconds: float, size_wanted: int) -> None:
        while self._entered_at and self.size > size_wanted:
            digest, entered_at = next(iter(self._entered_at.items()))
            if time.monotonic() < entered_at + seconds:
                return
            self.leave([digest])

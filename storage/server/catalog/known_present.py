"""Remembers some of the blobs that the disk catalog found lately, so that most lookups need no query."""

from collections.abc import Iterable

from ...digests import Digest

_GENERATION_MAX = 30_000


class KnownPresent:
    """It has two generations, and drops the older one whole. That costs far less for each blob than an `LruCache`."""

    def __init__(self) -> None:
        # Each digest maps to itself.
        self._young: dict[Digest, Digest] = {}
        self._old: dict[Digest, Digest] = {}

    def split(self, digests: Iterable[Digest]) -> tuple[list[Digest], list[Digest]]:
        """Returns those that are known, and the others.

        The known ones are the objects that are kept here. A caller that keeps them too adds no work for the garbage
        collector, whose passes would otherwise take about a fifth of the time of large lookups.
        """
        young, old = self._young, self._old
        known, unknown = [], []
        for digest in digests:
            if kept := young.get(digest) or old.get(digest):
                known.append(kept)
            else:
                unknown.append(digest)
        return known, unknown

    def update(self, digests: Iterable[Digest]) -> None:
        keep = self._young.setdefault
        for digest in digests:
            keep(digest, digest)
        if len(self._young) > _GENERATION_MAX:
            self._old, self._young = self._young, {}

    def discard(self, digest: Digest) -> None:
        self._young.pop(digest, None)
        self._old.pop(digest, None)

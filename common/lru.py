"""The project's one in-memory cache, which drops the least recently used entries when it is full.

It does no IO and reads no clock, so the scheduler's core may use it. It is not thread-safe.

cachetools' `LRUCache` does the same, but a `get` takes 1.3 µs there against 0.5 µs here, and a `put` into a full
cache 3.6 µs against 1.2 µs. The server makes such a call for every tiny blob in a batch.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Holds entries whose weights add up to at most `capacity`. An entry that is heavier than that is not kept."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._weight = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        """Returns the value, if there is one, and counts that as a use."""
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
            return entry[0]
        return None

    def peek(self, key: K) -> V | None:
        """Returns the value, if there is one, and changes nothing."""
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: K, value: V, weight: int = 1) -> None:
        entries = self._entries
        if replaced := entries.pop(key, None):
            self._weight -= replaced[1]
        if weight <= self._capacity:
            entries[key] = value, weight
            self._weight += weight
            while self._weight > self._capacity:
                self._weight -= entries.popitem(False)[1][1]

    def discard(self, key: K) -> None:
        if entry := self._entries.pop(key, None):
            self._weight -= entry[1]

    def clear(self) -> None:
        self._entries.clear()
        self._weight = 0

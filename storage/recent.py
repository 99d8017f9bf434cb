"""A bounded cache of what was used lately."""

from collections.abc import Hashable, Iterable
from itertools import filterfalse
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Two generations: when the young one is half the budget, the old one is dropped whole."""

    def __init__(self, budget: int) -> None:
        self._half = budget // 2
        self._young: dict[K, tuple[V, int]] = {}
        self._old: dict[K, tuple[V, int]] = {}
        self._weight = 0

    def get(self, key: K) -> V | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.pop(key, None):
            self.put(key, *entry)
            return entry[0]
        return None

    def put(self, key: K, value: V, weight: int) -> None:
        if weight > self._half:
            return
        self._weight += weight
        if self._weight > self._half:
            self._old, self._young, self._weight = self._young, {}, weight
        self._young[key] = value, weight

    def discard(self, key: K) -> None:
        self._young.pop(key, None)
        self._old.pop(key, None)


class RecentSet(Generic[K]):
    """The same for keys alone, many at a time."""

    def __init__(self, length_max: int) -> None:
        self._half = length_max // 2
        self._young: set[K] = set()
        self._old: set[K] = set()

    def lacking(self, keys: Iterable[K]) -> list[K]:
        return list(filterfalse(self._old.__contains__, filterfalse(self._young.__contains__, keys)))

    def update(self, keys: Iterable[K]) -> None:
        self._young.update(keys)
        if len(self._young) > self._half:
            self._old, self._young = self._young, set()

    def discard(self, key: K) -> None:
        self._young.discard(key)
        self._old.discard(key)

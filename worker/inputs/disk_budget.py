"""The one account of the disk space that the bot keeps between actions, which `--max-storage` limits.

Each store tells the budget what it holds and how to evict its oldest item. The budget alone decides who gives way:

- The blob cache may use all the space that the other stores leave, and is trimmed when they grow.
- Pulled images may take three quarters of the space. Their store evicts them, and nothing else pushes them out.
- Spares, kept trees and the trees of idle persistent workers share at most half of what the images leave. Within that,
  they give way in this order.

Neither the tree of a running action nor an image that is still being pulled is counted.
"""

import enum
import threading
from collections.abc import Callable


class Store(enum.IntEnum):
    """The stores that use the budget. When one needs room, those that are listed before it give way first."""

    SPARES = enum.auto()
    KEPT_TREES = enum.auto()
    WORKER_TREES = enum.auto()
    BLOB_CACHE = enum.auto()
    IMAGES = enum.auto()


_IN_HALF = (Store.SPARES, Store.KEPT_TREES, Store.WORKER_TREES)


class DiskBudget:
    """It is thread-safe. A store may hold its own lock during `charge` and `release`, but during no other call."""

    def __init__(self, bytes_max: int) -> None:
        self._bytes_max = bytes_max
        self._lock = threading.Lock()
        self._used = dict.fromkeys(Store, 0)
        self._evictors: dict[Store, Callable[[], bool]] = dict.fromkeys(Store, lambda: False)

    def register(self, store: Store, evict_oldest: Callable[[], bool]) -> None:
        """`evict_oldest` removes one item and releases its space. It returns False if the store has none to give."""
        self._evictors[store] = evict_oldest

    def allows(self, size: int) -> bool:
        """No single item may take more than half of the budget, because it would push out too many others."""
        return size <= self._bytes_max // 2

    def reserve(self, store: Store, size: int) -> bool:
        """Finds room for a spare or a tree, by evicting others. Returns whether it did."""
        if not self.allows(size):
            return False
        while not self._charge_within_half(store, size):
            if not any(self._evictors[other]() for other in Store if other <= store):
                return False
        self.trim()
        return True

    def charge(self, store: Store, size: int) -> None:
        """Counts space that is already in use. Call `trim` afterwards."""
        with self._lock:
            self._used[store] += size

    def release(self, store: Store, size: int) -> None:
        self.charge(store, -size)

    def trim(self) -> None:
        """Evicts blobs until all the stores together fit the budget."""
        while sum(self._used.values()) > self._bytes_max and self._evictors[Store.BLOB_CACHE]():
            pass

    def has_too_many_images(self) -> bool:
        return self._used[Store.IMAGES] > self._bytes_max * 3 // 4

    def is_exceeded_by_images(self) -> bool:
        return self._used[Store.IMAGES] > self._bytes_max

    def give_way_to_images(self) -> None:
        """Evicts from the other stores, after the images have grown."""
        while self._room_in_half() < 0 and any(self._evictors[store]() for store in _IN_HALF):
            pass
        self.trim()

    def free_disk(self) -> None:
        """Evicts half of the blob cache and everything else. Call it when the disk fills up before the budget does."""
        for store in Store:
            bytes_kept = self._used[store] // 2 if store is Store.BLOB_CACHE else 0
            while self._used[store] > bytes_kept and self._evictors[store]():
                pass

    def _room_in_half(self) -> int:
        used = self._used
        return (self._bytes_max - used[Store.IMAGES]) // 2 - sum(used[store] for store in _IN_HALF)

    def _charge_within_half(self, store: Store, size: int) -> bool:
        with self._lock:
            if size > self._room_in_half():
                return False
            self._used[store] += size
            return True

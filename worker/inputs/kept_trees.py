"""The staged trees that no action is using, and which of them to give the next one."""

import logging
import threading
from collections.abc import Callable

from ...client.blobs import Blobs
from ..system.work_folder import WorkDir, remove, stamps_show_every_write
from .blob_cache import Cache
from .directories import Inputs
from .spare_files import Spares
from .staged_tree import Tree

log = logging.getLogger(__name__)

# Bounds the memory that describes idle trees, at about 250 bytes each.
IDLE_ENTRIES_MAX = 1_000_000
_COMPARED_MAX = 8
# No result waits for the removal of a tree with more entries.
_REMOVED_AT_ONCE_MAX = 500
# A tree that would lose more entries than this, beyond those that it keeps, is saved for an action like its last.
_LOSS_MAX = 500


class Trees:
    """Thread-safe. Idle trees take their room from the cache's."""

    def __init__(self, work_dir: WorkDir, cache: Cache, slots: int) -> None:
        self._work_dir = work_dir
        self._cache = cache
        self._spares = Spares(work_dir, cache)
        self._idle_max = 2 * slots
        self._keeps_trees = stamps_show_every_write(work_dir.new_path())
        if not self._keeps_trees:
            log.info("inputs are copied afresh for each job: file times in %s miss some writes", work_dir.path)
        self._lock = threading.Lock()
        # The most recently used comes last.
        self._idle: dict[Tree, Inputs] = {}

    def stage(self, inputs: Inputs, blobs: Blobs, check: Callable[[], None]) -> Tree:
        """A tree that holds exactly `inputs`, to be handed to `put_back`."""

        def staged(tree: Tree) -> Tree:
            try:
                tree.stage(inputs, blobs, check)
            except BaseException:
                self._discard(tree, inputs)
                raise
            return tree

        if used := self._take_closest(inputs):
            try:
                return staged(used)
            except OSError as error:
                log.debug("cannot use a staged tree again: %s", error)
        return staged(Tree(self._work_dir.new_path(), self._cache, self._spares))

    def put_back(self, tree: Tree) -> None:
        """Never raises."""
        assert tree.inputs is not None
        if not (self._keeps_trees and tree.is_reusable and _swept(tree) and self._make_room(tree.inputs.disk_bytes)):
            self._discard(tree, tree.inputs)
            return
        with self._lock:
            self._idle[tree] = tree.inputs
        while self._too_many() and self._drop_oldest():
            pass

    def free_disk(self) -> None:
        while self._drop_oldest() or self._spares.drop_oldest():
            pass
        self._cache.halve()
        self._work_dir.finish_removing()

    def _discard(self, tree: Tree, inputs: Inputs) -> None:
        tree.close()
        if inputs.entries > _REMOVED_AT_ONCE_MAX:
            self._work_dir.remove_later(tree.home)
        else:
            remove(tree.home)

    def _make_room(self, size: int) -> bool:
        if size > self._cache.reservable_bytes:
            return False
        while not self._spares.make_room(size):
            if not self._drop_oldest():
                return False
        return True

    def _too_many(self) -> bool:
        with self._lock:
            return len(self._idle) > self._idle_max or sum(i.entries for i in self._idle.values()) > IDLE_ENTRIES_MAX

    def _take_closest(self, wanted: Inputs) -> Tree | None:
        def gain(held: Inputs) -> int:
            if held.root == wanted.root:
                return held.entries
            shared = sum(held.listings[digest].entries for digest in held.listings.keys() & wanted.listings.keys())
            # Folders that differ in a few files share no digest, so a tree of about the same size is worth a try.
            return shared + min(held.entries, wanted.entries) - held.entries

        with self._lock:
            gains = {tree: gain(self._idle[tree]) for tree in list(reversed(self._idle))[:_COMPARED_MAX]}
            tree = max(gains, key=gains.__getitem__, default=None)
            if tree is None or gains[tree] < -_LOSS_MAX:
                return None
            self._cache.release(self._idle.pop(tree).disk_bytes)
        return tree

    def _drop_oldest(self) -> bool:
        with self._lock:
            if (tree := next(iter(self._idle), None)) is None:
                return False
            inputs = self._idle.pop(tree)
        self._cache.release(inputs.disk_bytes)
        self._discard(tree, inputs)
        return True


def _swept(tree: Tree) -> bool:
    try:
        tree.sweep()
    except OSError:
        return False
    return True

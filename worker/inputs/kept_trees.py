"""Keeps staged trees between actions, and gives each action the tree that needs the fewest changes.

Staging 10,000 small files afresh takes about 700 ms of CPU time on ext4. Reusing their tree takes 4 ms.
"""

import logging
import threading
from collections.abc import Callable

from ...client.blobs import Blobs
from ..system.files import stamps_show_every_write
from ..system.work_folder import WorkDir
from .blob_cache import BlobCache
from .directories import InputTree
from .disk_budget import DiskBudget, Store
from .file_watcher import FileWatcher
from .spares import Spares, discard
from .staged_tree import StagedTree

log = logging.getLogger(__name__)

# This bounds the memory that describes idle trees, which is about 250 bytes for each entry.
IDLE_ENTRIES_MAX = 1_000_000
_COMPARED_MAX = 8
# If reuse would remove this many more entries than it keeps, the tree is saved for a more similar action.
_LOSS_MAX = 500


class KeptTrees:
    """It is thread-safe. A tree counts towards the disk budget while no action is using it."""

    def __init__(self, work_dir: WorkDir, budget: DiskBudget, cache: BlobCache, slots: int) -> None:
        self._work_dir = work_dir
        self._budget = budget
        self._cache = cache
        self._watcher = FileWatcher()
        self._spares = Spares(work_dir, budget, self._watcher)
        self._idle_max = 2 * slots
        self._keeps_trees = stamps_show_every_write(work_dir.new_path())
        if not self._keeps_trees:
            log.info("inputs are copied afresh for each job: file times in %s miss some writes", work_dir.path)
        self._lock = threading.Lock()
        # The most recently used tree comes last.
        self._idle: dict[StagedTree, InputTree] = {}
        budget.register(Store.KEPT_TREES, self._evict_oldest)

    def stage(self, inputs: InputTree, blobs: Blobs, check: Callable[[], None]) -> StagedTree:
        """Returns a tree that holds exactly `inputs`. Hand it to `put_back` afterwards."""

        def staged(used: StagedTree | None, with_spare_folders: bool) -> StagedTree:
            tree = used or StagedTree(self._work_dir.new_path(), self._cache, self._spares, self._watcher)
            try:
                tree.stage(inputs, blobs, check, with_spare_folders=with_spare_folders)
            except BaseException:
                self._discard(tree, inputs)
                raise
            return tree

        if (used := self._take_closest(inputs)) or any(map(self._spares.has_folder, inputs.directories)):
            try:
                return staged(used, with_spare_folders=True)
            except OSError as error:
                log.debug("cannot use a staged tree again: %s", error)
        return staged(None, with_spare_folders=False)

    def new_private_tree(self) -> StagedTree:
        """Returns an empty tree that gives no file or folder to any other. The caller keeps and removes it."""
        no_spares = Spares(self._work_dir, DiskBudget(0), self._watcher)
        return StagedTree(self._work_dir.new_path(), self._cache, no_spares, self._watcher)

    def put_back(self, tree: StagedTree) -> None:
        """Keeps the tree for a later action, or removes it. It never raises."""
        assert tree.inputs is not None
        is_worth_keeping = self._keeps_trees and tree.is_reusable and _cleaned(tree)
        if not (is_worth_keeping and self._budget.reserve(Store.KEPT_TREES, tree.inputs.disk_bytes)):
            self._discard(tree, tree.inputs)
            return
        with self._lock:
            self._idle[tree] = tree.inputs
        while self._too_many() and self._evict_oldest():
            pass

    def _discard(self, tree: StagedTree, inputs: InputTree) -> None:
        tree.close()
        discard(self._work_dir, tree.home, inputs.entries)

    def _too_many(self) -> bool:
        with self._lock:
            return len(self._idle) > self._idle_max or sum(i.entries for i in self._idle.values()) > IDLE_ENTRIES_MAX

    def _take_closest(self, wanted: InputTree) -> StagedTree | None:
        def gain(held: InputTree) -> int:
            if held.root == wanted.root:
                return held.entries
            shared = sum(
                held.directories[digest].entries for digest in held.directories.keys() & wanted.directories.keys()
            )
            # Folders that differ in a few files share no digest, so a tree of about the same size is worth a try.
            return shared + min(held.entries, wanted.entries) - held.entries

        with self._lock:
            gains = {tree: gain(self._idle[tree]) for tree in list(reversed(self._idle))[:_COMPARED_MAX]}
            tree = max(gains, key=gains.__getitem__, default=None)
            if tree is None or gains[tree] < -_LOSS_MAX:
                return None
            self._budget.release(Store.KEPT_TREES, self._idle.pop(tree).disk_bytes)
        return tree

    def _evict_oldest(self) -> bool:
        with self._lock:
            if (tree := next(iter(self._idle), None)) is None:
                return False
            inputs = self._idle.pop(tree)
        self._budget.release(Store.KEPT_TREES, inputs.disk_bytes)
        self._discard(tree, inputs)
        return True


def _cleaned(tree: StagedTree) -> bool:
    try:
        tree.remove_leftovers()
    except OSError:
        return False
    return True

"""A disk that fills up at any step of staging leaves no file, no watch and no charge behind."""

import contextlib
import errno
import itertools
import os

from matchyard.client.blobs import Blobs
from matchyard.common.limits import GIB
from matchyard.storage.digests import SHA256, Digest
from matchyard.worker.inputs.blob_cache import BlobCache
from matchyard.worker.inputs.directories import DirectoryCache
from matchyard.worker.inputs.disk_budget import DiskBudget, Store
from matchyard.worker.inputs.kept_trees import KeptTrees
from matchyard.worker.system.work_folder import WorkDir
from tests.worker.test_staging import LARGE, library


@contextlib.contextmanager
def disk_full_after(steps, monkeypatch):
    """Gives a list, which stays empty if the steps were enough."""
    counter, refused = itertools.count(), []

    def failing(call):
        def attempt(*arguments):
            if next(counter) < steps:
                return call(*arguments)
            refused.append(arguments)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return attempt

    with monkeypatch.context() as patch:
        for name in ("mkdir", "rename", "symlink", "write"):
            patch.setattr(os, name, failing(getattr(os, name)))
        yield refused


def test_a_full_disk_at_any_step_leaves_nothing_behind(yard, tmp_path, monkeypatch):
    kept, spare, leaving = library("kept"), library("spare"), library("leaving") | {"large": LARGE}
    before, after = {"a": {"kept": kept, "leaving": leaving}}, {"b": {"k": kept, "s": spare}, "c": library("new", 1)}
    yard.start_bot()
    blobs, directories = Blobs(yard.client.connection), DirectoryCache()
    *history, last = [
        directories.fetch(blobs, Digest.from_proto(yard.run("true", inputs).input_root, SHA256), [])[0]
        for inputs in ({"spare": spare}, before, before, after)
    ]
    with contextlib.closing(WorkDir(tmp_path / "work")) as work_dir:
        budget = DiskBudget(GIB)
        trees = KeptTrees(work_dir, budget, BlobCache(work_dir.cache, budget), slots=1)
        for steps in itertools.count():
            for inputs in history:
                trees.put_back(trees.stage(inputs, blobs, lambda: None))
            with disk_full_after(steps, monkeypatch) as refused, contextlib.suppress(OSError):
                trees.put_back(trees.stage(last, blobs, lambda: None))
            budget.free_disk()
            work_dir.finish_removing()
            assert list(work_dir.run.iterdir()) == [], steps
            assert (budget._used[Store.SPARES], budget._used[Store.KEPT_TREES]) == (0, 0), steps
            assert trees._watcher._watches_of == {}, steps
            if not refused:
                break
    assert steps > 5

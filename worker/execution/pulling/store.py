"""Keeps unpacked images in the work folder, within the disk budget.

Each image is a folder with its files in `root` and the rest in `image.json`, whose time of change is its last use. A
folder enters and leaves by one rename, so a kill leaves no half image.
"""

import contextlib
import hashlib
import json
import logging
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ....common.needs.image_names import ImageName, covers, parse_image_name
from ....common.units import format_size
from ...inputs.disk_budget import DiskBudget, Store
from ...system import files
from ...system.work_folder import WorkDir

log = logging.getLogger(__name__)

_FOLDER, _RECORD = "pulled-images", "image.json"


class StoredImage(NamedTuple):
    folder: Path
    size: int
    env: list[str]

    @property
    def root(self) -> Path:
        return self.folder / "root"


class ImageStore:
    """It is thread-safe, and every name has a digest. At its start it drops the images that `prefixes` do not cover."""

    def __init__(
        self, work_dir: WorkDir, budget: DiskBudget, prefixes: frozenset[str], on_change: Callable[[], None]
    ) -> None:
        self._work_dir, self._budget, self._on_change = work_dir, budget, on_change
        self._folder = work_dir.path / _FOLDER
        self._lock = threading.Lock()
        self._images: OrderedDict[ImageName, StoredImage] = OrderedDict()  # The least recently used comes first.
        self._pins: Counter[ImageName] = Counter()
        self._load(prefixes)
        budget.register(Store.IMAGES, self._evict_oldest)
        self._trim()

    def _load(self, prefixes: frozenset[str]) -> None:
        found = []
        for folder in self._folder.glob("*"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                record = json.loads((folder / _RECORD).read_bytes())
                if (name := parse_image_name(record["name"])) and covers(prefixes, name):
                    image = StoredImage(folder, int(record["size"]), record["env"])
                    found.append(((folder / _RECORD).stat().st_mtime_ns, name, image))
                    continue
            if path := self._set_aside(folder):
                self._work_dir.remove_later(path)
        for _, name, image in sorted(found):
            self._images[name] = image
            self._budget.charge(Store.IMAGES, image.size)

    def names(self) -> list[ImageName]:
        """The most recently used comes first."""
        with self._lock:
            return list(reversed(self._images))

    @contextlib.contextmanager
    def pinned(self, name: ImageName) -> Iterator[None]:
        """Keeps the image from being evicted. It need not be here yet."""
        with self._lock:
            self._pins[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._pins -= Counter([name])
            self._trim()

    def use(self, name: ImageName) -> StoredImage | None:
        with self._lock:
            if (image := self._images.get(name)) is None:
                return None
            if not image.root.is_dir():
                log.warning("the image %s was deleted, so it is pulled again", name)
                self._forget(name)
                return None
            self._images.move_to_end(name)
            with contextlib.suppress(OSError):
                os.utime(image.folder / _RECORD)
            return image

    def add(self, name: ImageName, unpacked: Path, size: int, env: list[str]) -> StoredImage:
        """Moves in `unpacked`, which holds `root`."""
        (unpacked / _RECORD).write_text(json.dumps({"name": str(name), "size": size, "env": env}))
        folder = self._folder / hashlib.sha256(str(name).encode()).hexdigest()[:32]
        with self._lock:
            if (image := self._images.get(name)) is None:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                files.remove(bytes(folder))
                unpacked.rename(folder)
                image = self._images[name] = StoredImage(folder, size, env)
                self._budget.charge(Store.IMAGES, size)
        self._trim()
        self._budget.give_way_to_images()
        self._on_change()
        return image

    def _trim(self) -> None:
        # The latest image may be larger than the images' share. It must not be pulled again for each action.
        while self._budget.has_too_many_images() and self._evict_oldest(spares_latest=True):
            pass

    def _evict_oldest(self, *, spares_latest: bool = False) -> bool:
        with self._lock:
            names = list(self._images)
            if spares_latest and not self._budget.is_exceeded_by_images():
                names = names[:-1]
            if (name := next((name for name in names if name not in self._pins), None)) is None:
                return False
            image = self._forget(name)
            path = self._set_aside(image.folder)
        log.info("evicted the image %s (%s)", name, format_size(image.size))
        if path:
            self._work_dir.remove_later(path)
        self._on_change()
        return True

    def _forget(self, name: ImageName) -> StoredImage:
        image = self._images.pop(name)
        self._budget.release(Store.IMAGES, image.size)
        return image

    def _set_aside(self, folder: Path) -> bytes | None:
        """Frees the folder's name for a later pull. Returns what is left to remove."""
        try:
            os.rename(folder, path := self._work_dir.new_path())
        except OSError:
            # A full disk may have no room for a new name. Without its record, what is left counts as no image.
            files.remove(bytes(folder / _RECORD))
            files.remove(bytes(folder))
            return None
        return path

"""The `ImageProvider` for `--pull-images`."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ....common.needs.image_names import ImageName, covers, parse_image_name, tag_warning
from ....common.needs.warm_keys import image_key
from ....common.units import format_duration, format_size
from ...system import files
from ...system.work_folder import WorkDir
from ..executor import Executor, PulledImage
from ..images import Waiter
from .puller import Puller
from .shared_work import SharedWork, Task
from .store import ImageStore, StoredImage

log = logging.getLogger(__name__)

# A tag is looked up again after this long.
TAG_KEPT_SECONDS = 300.0
TAGS_KEPT_MAX = 1000
# The server hears of this many images, which are those that were used last.
IMAGES_REPORTED_MAX = 64


class _Lookup(NamedTuple):
    image: ImageName
    at: float


class PulledImages:
    def __init__(
        self,
        prefixes: frozenset[str],
        work_dir: WorkDir,
        puller: Puller,
        store: ImageStore,
        sandbox_in: Callable[[Path], Executor],
        on_change: Callable[[], None],
    ) -> None:
        """`sandbox_in` makes a new executor for an unpacked image. `on_change` hears that `warm_keys` may differ."""
        self._prefixes, self._work_dir, self._puller, self._store = prefixes, work_dir, puller, store
        self._sandbox_in = sandbox_in
        self._lookups: SharedWork[ImageName] = SharedWork(on_change)
        self._pulls: SharedWork[StoredImage] = SharedWork(on_change)
        self._lock = threading.Lock()
        self._tags: dict[ImageName, _Lookup] = {}  # The latest lookup comes last.

    def serves(self, image: str, image_key: str) -> bool:
        return covers(self._prefixes, parse_image_name(image))

    @contextlib.contextmanager
    def open(self, image: str, waiter: Waiter) -> Iterator[Executor]:
        asked = parse_image_name(image)
        assert asked
        name = asked if asked.digest else self._resolve(asked, waiter)
        with self._store.pinned(name):
            stored = self._store.use(name) or self._pulls.run(name, partial(self._pull, name), waiter)
            executor = self._sandbox_in(stored.root)
            variables = (text.encode().partition(b"=") for text in stored.env)
            env = {variable: value for variable, equals, value in variables if variable and equals}
            executor.image = PulledImage(name=str(name), tag=asked.tag, env=env)
            yield executor

    def warm_keys(self) -> list[str]:
        """An image that is being pulled counts, so that its other actions come here and share the pull."""
        names = [*self._pulls.names(), *self._store.names()][:IMAGES_REPORTED_MAX]
        with self._lock:
            tags = [tag for tag, lookup in self._tags.items() if lookup.image in names]
        return [image_key(name) for name in (*names, *tags[-IMAGES_REPORTED_MAX:])]

    def _resolve(self, tag: ImageName, waiter: Waiter) -> ImageName:
        if (known := self._tags.get(tag)) and time.monotonic() < known.at + TAG_KEPT_SECONDS:
            return known.image
        return self._lookups.run(tag, partial(self._look_up, tag), waiter)

    def _look_up(self, tag: ImageName, task: Task[ImageName]) -> ImageName:
        with self._scratch() as scratch:
            image = tag.at(self._puller.resolve(tag, scratch, task))
        with self._lock:
            before = self._tags.pop(tag, None)
            self._tags[tag] = _Lookup(image, time.monotonic())
            if len(self._tags) > TAGS_KEPT_MAX:
                del self._tags[next(iter(self._tags))]
        if before is None or before.image != image:
            log.warning("%s", tag_warning(tag.tag, str(image)))
        return image

    def _pull(self, name: ImageName, task: Task[StoredImage]) -> StoredImage:
        if stored := self._store.use(name):
            return stored  # Another pull has ended since the caller looked.
        started_at = time.monotonic()
        with self._scratch() as scratch:
            size, env = self._puller.pull(name, scratch, task)
            stored = self._store.add(name, scratch / "image", size, env)
        log.info("pulled %s (%s) in %s", name, format_size(size), format_duration(time.monotonic() - started_at))
        return stored

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        os.mkdir(path := self._work_dir.new_path(), 0o700)
        try:
            yield Path(os.fsdecode(path))
        finally:
            files.remove(path)

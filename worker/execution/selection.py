"""Builds the executors and image providers that the bot's settings ask for, and chooses among them for each action."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ...client.blobs import local_errors
from ...common.errors import NotReady, SetupError
from ...common.needs.image_names import flag_for
from ...common.needs.vocabulary import IMAGE
from ...common.text import clip
from ..inputs.disk_budget import DiskBudget
from ..settings import Settings
from ..system.work_folder import WorkDir
from .adb_relay import AdbRelay
from .bubblewrap import Bubblewrap
from .bwrap_executor import ReadOnlyToolsExecutor
from .executor import Executor
from .images import ANY_IMAGE, ClaimedImages, ConfiguredImage, ImageProvider, Waiter
from .launcher_pool import LauncherPool
from .plain import PlainExecutor
from .pulling.provider import PulledImages
from .pulling.puller import Puller
from .pulling.store import ImageStore
from .rootfs import RootfsExecutor
from .shared_files import SharedFiles
from .wrapper import WrapperExecutor

log = logging.getLogger(__name__)


class Executors:
    """All of one bot's executors. `default` runs the actions that name no image.

    Any thread may call `on_change`, when `warm_keys` may have changed.
    """

    def __init__(
        self, settings: Settings, work_dir: WorkDir, budget: DiskBudget, on_change: Callable[[], None]
    ) -> None:
        prefixes = frozenset(settings.pull_images)
        # Even a bot that pulls nothing has the store, which removes what an earlier run has pulled.
        store = ImageStore(work_dir, budget, prefixes, on_change)
        self._pulled: PulledImages | None = None
        self._launchers = launchers = LauncherPool(settings.slots, work_dir.run)
        self.default: Executor = PlainExecutor(launchers)
        by_image: dict[str, Executor] = {
            name: WrapperExecutor(launchers, template) for name, template in settings.image_wrappers.items()
        }
        if bubblewrap := _find_bubblewrap(settings, work_dir):
            sandbox = partial(ReadOnlyToolsExecutor, launchers, bubblewrap, SharedFiles(work_dir))
            private = settings.private_paths()
            if settings.sandbox == "rootfs":
                self.default = RootfsExecutor(launchers, bubblewrap)
            elif settings.sandbox != "none":
                self.default = sandbox(None, settings.sandbox_mounts, private)
            for name, folder in settings.image_folders.items():
                with local_errors("read the image", folder):
                    by_image[name] = sandbox(folder, (), private)
            if prefixes:
                puller = Puller(bubblewrap.path, prefixes, settings.registry_auth, settings.storage_bytes_max)
                in_image = partial(sandbox, extra=(), private=private)
                self._pulled = PulledImages(prefixes, work_dir, puller, store, in_image, on_change)
        # The first provider that serves an image is used, so exact names come before pulling, and that before `*`.
        names = sorted(by_image, key=lambda name: name == ANY_IMAGE)
        self._providers: list[ImageProvider] = [ConfiguredImage(name, by_image[name]) for name in names]
        if self._pulled:
            self._providers.insert(len(by_image.keys() - {ANY_IMAGE}), self._pulled)
        self._providers.append(ClaimedImages(settings.properties, self.default))

    def open(self, image: str, image_key: str, waiter: Waiter) -> AbstractContextManager[Executor]:
        """Supplies the executor for an action that asks for `image`, which may be empty. See `ImageProvider`."""
        if not image:
            return nullcontext(self.default)
        for provider in self._providers:
            if provider.serves(image, image_key):
                return provider.open(image, waiter)
        pull = f"start it with {flag}, " if (flag := flag_for(image)) else ""
        raise NotReady(
            f"the action asks for the image {clip(image)}, which this bot does not serve: "
            f"{pull}give it --image or --image-wrapper with that name, or claim it with -w {IMAGE}"
        )

    def warm_keys(self) -> list[str]:
        """Names what is ready here, so that the server prefers this bot for the jobs that can use it."""
        return self._pulled.warm_keys() if self._pulled else []

    def close(self) -> None:
        self._launchers.close()


def _find_bubblewrap(settings: Settings, work_dir: WorkDir) -> Bubblewrap | None:
    """Returns None if the bot does not need bubblewrap, or may do without it and has none that works."""
    flag = "--image" if settings.image_folders else "--pull-images" if settings.pull_images else ""
    if settings.dummy or (settings.sandbox == "none" and not flag):
        return None
    try:
        return Bubblewrap(AdbRelay(work_dir))
    except SetupError as error:
        if flag:
            raise SetupError(f"{flag} cannot be served: {error}") from None
        if settings.sandbox != "auto":
            raise SetupError(f"{error}. Mend that, or use --sandbox none") from None
        log.warning("actions will run without a sandbox: %s", error)
        return None

"""Builds the executors and image providers that the bot's settings ask for, and chooses among them for each action."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ...client.blobs import local_errors
from ...common.errors import NotReady, SetupError
from ...common.needs.vocabulary import IMAGE
from ...common.text import clip
from ..settings import Settings
from ..system.work_folder import WorkDir
from .adb_relay import AdbRelay
from .bubblewrap import Bubblewrap
from .bwrap_executor import ReadOnlyToolsExecutor
from .executor import Executor
from .images import ANY_IMAGE, ClaimedImages, ConfiguredImage, ImageProvider
from .launcher_pool import LauncherPool
from .plain import PlainExecutor
from .rootfs import RootfsExecutor
from .shared_files import SharedFiles
from .wrapper import WrapperExecutor

log = logging.getLogger(__name__)


class Executors:
    """All of one bot's executors. `default` runs the actions that name no image."""

    def __init__(self, settings: Settings, work_dir: WorkDir) -> None:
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
        # The first provider that serves an image is used, so exact names come before `*`.
        names = sorted(by_image, key=lambda name: name == ANY_IMAGE)
        self._providers: list[ImageProvider] = [ConfiguredImage(name, by_image[name]) for name in names]
        self._providers.append(ClaimedImages(settings.properties, self.default))

    def open(self, image: str, image_key: str, check: Callable[[], None]) -> AbstractContextManager[Executor]:
        """Supplies the executor for an action that asks for `image`, which may be empty. See `ImageProvider`."""
        if not image:
            return nullcontext(self.default)
        for provider in self._providers:
            if provider.serves(image, image_key):
                return provider.open(image, check)
        raise NotReady(
            f"the action asks for the image {clip(image)}, which this bot does not serve: "
            f"give it --image or --image-wrapper with that name, or claim it with -w {IMAGE}"
        )

    def close(self) -> None:
        self._launchers.close()


def _find_bubblewrap(settings: Settings, work_dir: WorkDir) -> Bubblewrap | None:
    """Returns None if the bot does not need bubblewrap, or may do without it and has none that works."""
    if settings.dummy or (settings.sandbox == "none" and not settings.image_folders):
        return None
    try:
        return Bubblewrap(AdbRelay(work_dir))
    except SetupError as error:
        if settings.image_folders:
            raise SetupError(f"--image cannot be served: {error}") from None
        if settings.sandbox != "auto":
            raise SetupError(f"{error}. Mend that, or use --sandbox none") from None
        log.warning("actions will run without a sandbox: %s", error)
        return None

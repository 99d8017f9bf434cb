"""Which sandbox an action gets: its `container-image`'s, else the bot's own."""

import logging

from ...client.blobs import local_errors
from ...common.errors import NotReady, SetupError
from ...common.needs.vocabulary import IMAGE
from ...common.text import clip
from ..settings import Settings
from ..system import work_folder as disk
from .adb_relay import AdbRelay
from .bubblewrap import Hosted, Rootfs, Tool
from .executor import Sandbox
from .wrapper import Wrapper

log = logging.getLogger(__name__)

ANY_IMAGE = "*"


class Sandboxes:
    def __init__(self, settings: Settings, work_dir: disk.WorkDir) -> None:
        self.default = Sandbox()
        self._properties = settings.properties
        self._by_image: dict[str, Sandbox] = {name: Wrapper(line) for name, line in settings.image_wrappers.items()}
        if settings.dummy or (settings.sandbox == "none" and not settings.image_folders):
            return
        try:
            tool = Tool(AdbRelay(work_dir))
        except SetupError as error:
            if settings.image_folders:
                raise SetupError(f"--image cannot be served: {error}") from None
            if settings.sandbox != "auto":
                raise SetupError(f"{error}. Mend that, or use --sandbox none") from None
            log.warning("actions will run without a sandbox: %s", error)
            return
        private = settings.private_paths()
        if settings.sandbox == "rootfs":
            self.default = Rootfs(tool)
        elif settings.sandbox != "none":
            self.default = Hosted(tool, None, settings.sandbox_mounts, private)
        for name, folder in settings.image_folders.items():
            with local_errors("read the image", folder):
                self._by_image[name] = Hosted(tool, folder, (), private)

    def for_image(self, image: str, image_key: str) -> Sandbox:
        """`image_key` is the key under which this bot reported the image, which may be an alias of the server's."""
        if not image:
            return self.default
        if served := self._by_image.get(image) or self._by_image.get(ANY_IMAGE):
            return served
        # An image that is only claimed with `-w` is the operator's word that the host will do.
        if any(key in (IMAGE, image_key) and value in (image, ANY_IMAGE) for key, value in self._properties):
            return self.default
        raise NotReady(
            f"the action asks for the image {clip(image)}, which this bot does not serve: "
            f"give it --image or --image-wrapper with that name, or claim it with -w {IMAGE}"
        )

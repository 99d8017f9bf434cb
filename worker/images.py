"""Which sandbox an action gets: its `container-image`'s, else the bot's own."""

import logging
import os
import re
import shlex
import shutil

from ..client.blobs import local_errors
from ..common.errors import BadRequest, MatchyardError, SetupError
from ..common.text import clip
from . import disk
from .adb import AdbRelay
from .bubblewrap import Hosted, Rootfs, Tool
from .launcher import EXITED, UNSTARTED, Ending
from .paths import shown
from .processes import last_line
from .sandbox import Launch, Sandbox, Spawn
from .settings import Settings

log = logging.getLogger(__name__)

ANY_IMAGE = "*"
# How podman and docker say that they, not the command, failed.
WRAPPER_FAILED = 125
_WRAPPER_VARIABLES = (b"PATH", b"HOME", b"USER", b"XDG_RUNTIME_DIR", b"DOCKER_HOST", b"CONTAINER_HOST")
_PLACEHOLDER = re.compile(rb"\{(image|root|workdir|env-file|network)\}")
_is_image_name = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]*").fullmatch


class Wrapper(Sandbox):
    """Hands the command to a program of the operator's, which does the isolating."""

    name = "wrapper"
    is_supervised = False
    # Killed before it has passed SIGTERM on, it would leave its container running.
    grace_seconds_min = 2.0

    def __init__(self, template: str) -> None:
        try:
            words = shlex.split(template)
        except ValueError as error:
            raise SetupError(f"cannot read the wrapper '{clip(template)}': {error}") from None
        if not words or not (program := shutil.which(words[0])):
            raise SetupError(f"the program of the wrapper '{clip(template)}' is not installed")
        self._program = os.fsencode(os.path.abspath(program))
        self._words = [os.fsencode(word) for word in words]

    def prepare(self, launch: Launch) -> Spawn:
        image = launch.image.removeprefix("docker://")
        if not _is_image_name(image):
            raise BadRequest(f"container-image '{clip(launch.image)}' is not an image's name")
        for name, value in launch.env.items():
            if re.search(rb"\s|^#|\*$", name) or b"\n" in value or b"\r" in value:
                raise BadRequest(f"the variable '{shown(name)}' cannot be passed to a container in an env file")
        disk.write_file(launch.scratch + b"/env", b"".join(b"%s=%s\n" % pair for pair in launch.env.items()))
        values = {
            b"image": image.encode(),
            b"root": launch.view.root,
            b"workdir": launch.cwd,
            b"env-file": launch.scratch + b"/env",
            b"network": b"host" if launch.network else b"none",
        }
        words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self._words]
        # The wrapper runs on the host, so the action has no say in its environment.
        env = {name: os.environb[name] for name in _WRAPPER_VARIABLES if name in os.environb}
        return Spawn(self._program, words + launch.arguments, env, launch.scratch)

    def conclude(self, launch: Launch, ending: Ending) -> None:
        if ending.cause == UNSTARTED:
            raise MatchyardError(f"cannot start the wrapper {shown(self._program)}: {os.strerror(ending.number)}")
        if ending.cause == EXITED and ending.number == WRAPPER_FAILED:
            with open(launch.scratch + b"/stderr", "rb") as stderr:
                raise MatchyardError(f"the wrapper for {clip(launch.image)} failed: {last_line(stderr)}")


class Sandboxes:
    def __init__(self, settings: Settings, work_dir: disk.WorkDir) -> None:
        self.default = Sandbox()
        self._by_image: dict[str, Sandbox] = {name: Wrapper(line) for name, line in settings.image_wrappers.items()}
        if settings.dummy or (settings.sandbox == "none" and not settings.image_folders):
            return
        try:
            tool = Tool(AdbRelay(work_dir))
        except SetupError as error:
            if settings.image_folders:
                raise SetupError(f"--image cannot be served: {error}") from None
            if settings.sandbox != "auto":
                raise SetupError(f"{error}: mend that, or use --sandbox none") from None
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

    def for_image(self, image: str) -> Sandbox:
        """An image that is only claimed with `-w` is the operator's word that the host will do."""
        return (image and (self._by_image.get(image) or self._by_image.get(ANY_IMAGE))) or self.default

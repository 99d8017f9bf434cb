"""The executor for `--image-wrapper`, which runs a command through an operator's tool such as `podman run`."""

import os
import re
import shlex
import shutil

from ...common.errors import BadRequest, MatchyardError, SetupError
from ...common.limits import KIB
from ...common.needs.run_settings import BLOCK_NETWORK, ROOT_PATH, USER, RunSettings
from ...common.text import clip
from ..system import files
from ..system.tree_paths import shown
from .executor import Run, refusal
from .launcher import EXITED, UNSTARTED, Report
from .launcher_pool import LauncherPool
from .launching_executor import LaunchingExecutor, Spawn

# podman and Docker exit with this code when they have failed themselves.
WRAPPER_FAILED = 125
# When Docker cannot reach its daemon it may exit with one of these instead: 1 in version 29, and 126 before. Commands
# exit with them too, so only the text tells the two apart. The complaint has to be all that was printed.
_AMBIGUOUS_CODES = (1, 126)
_NO_DAEMON = re.compile(
    r"(warning: .*\n)*(docker: )?(got )?(permission denied while trying|failed|cannot)( to)? connect to the docker .*",
    re.IGNORECASE,
)
_USAGE_HINT = re.compile(r"(See|Run) '\w+ run --help'.*")
_COMPLAINT_BYTES_MAX = 4 * KIB
_WRAPPER_VARIABLES = (b"PATH", b"HOME", b"USER", b"XDG_RUNTIME_DIR", b"DOCKER_HOST", b"CONTAINER_HOST")
_PLACEHOLDER = re.compile(rb"\{(image|root|root-inside|workdir|env-file|network|user)\}")
# An action chooses these two values, so neither may be able to start an option or to extend one.
_is_image_name = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]*").fullmatch
_is_mount_point = re.compile(r"/[\w./@+-]+", re.ASCII).fullmatch


class WrapperExecutor(LaunchingExecutor):
    """Fills in the placeholders of `template` and appends the command. The wrapper does all the isolating."""

    name = "wrapper"
    is_supervised = False
    adds_image_env = True
    # If the wrapper were killed before it has passed SIGTERM on, its container would keep running.
    grace_seconds_min = 2.0

    def __init__(self, launchers: LauncherPool, template: str) -> None:
        super().__init__(launchers)
        try:
            words = shlex.split(template)
        except ValueError as error:
            raise SetupError(f"cannot read the wrapper '{clip(template)}': {error}") from None
        if not words or not (program := shutil.which(words[0])):
            raise SetupError(f"the program of the wrapper '{clip(template)}' is not installed")
        self._program = os.fsencode(os.path.abspath(program))
        self._words = [os.fsencode(word) for word in words]

    def admit(self, settings: RunSettings) -> None:
        asked = [
            (settings.root_path, ROOT_PATH, "{root-inside}"),
            (settings.user, USER, "{user}"),
            (settings.must_block_network, BLOCK_NETWORK, "{network}"),
        ]
        for value, key, placeholder in asked:
            if value and not any(placeholder.encode() in word for word in self._words):
                why = f"this bot's --image-wrapper has no {placeholder}: add that, or remove the property"
                raise refusal(settings, key, why)
        if settings.root_path and not _is_mount_point(settings.root_path):
            raise BadRequest(f"{ROOT_PATH}={clip(settings.root_path)} cannot be a mount point in a container")

    def prepare(self, run: Run) -> Spawn:
        image = run.settings.image.removeprefix("docker://")
        if not _is_image_name(image):
            raise BadRequest(f"container-image '{clip(run.settings.image)}' is not an image's name")
        for name, value in run.env.items():
            if re.search(rb"\s|^#|\*$", name) or b"\n" in value or b"\r" in value:
                raise BadRequest(f"the variable '{shown(name)}' cannot be passed to a container in an env file")
        files.write_file(run.scratch + b"/env", b"".join(b"%s=%s\n" % pair for pair in run.env.items()))
        values = {
            b"image": image.encode(),
            b"root": run.view.root,
            b"root-inside": run.view.seen_as,
            b"workdir": run.view.inside(run.cwd),
            b"user": _user(run.settings).encode(),
            b"env-file": run.scratch + b"/env",
            b"network": b"host" if run.settings.network else b"none",
        }
        words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self._words]
        # The wrapper runs on the host, so the action has no say in its environment.
        env = {name: os.environb[name] for name in _WRAPPER_VARIABLES if name in os.environb}
        return Spawn(self._program, words + run.arguments, env, run.scratch)

    def conclude(self, run: Run, report: Report) -> None:
        if report.cause == UNSTARTED:
            raise MatchyardError(f"cannot start the wrapper {shown(self._program)}: {os.strerror(report.number)}")
        if report.cause != EXITED or report.number not in (WRAPPER_FAILED, *_AMBIGUOUS_CODES):
            return
        complaint = _complaint(run.stderr)
        has_printed = os.path.getsize(run.stdout)
        if report.number == WRAPPER_FAILED or (_NO_DAEMON.fullmatch(complaint) and not has_printed):
            last_line = clip(complaint.rpartition("\n")[2], 300)
            raise MatchyardError(f"the wrapper for {clip(run.settings.image)} failed: {last_line}")


def _user(settings: RunSettings) -> str:
    """Returns the user that the action names. The default is the bot's own, so that it can remove the outputs."""
    uid = os.geteuid() if settings.uid is None else settings.uid
    return settings.user or f"{uid}:{os.getegid() if settings.gid is None else settings.gid}"


def _complaint(path: bytes) -> str:
    """Returns the end of what the wrapper printed, without its advice to run `--help`."""
    with open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _COMPLAINT_BYTES_MAX, 0))
        return _USAGE_HINT.sub("", file.read().decode(errors="replace")).strip()

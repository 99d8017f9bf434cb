"""Runs skopeo, which downloads an image and verifies its digests, and umoci, which unpacks it."""

import contextlib
import hashlib
import json
import math
import os
import platform
import shutil
import signal
import stat
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ....common.errors import MatchyardError, NotReady, SetupError, Unavailable
from ....common.limits import KIB
from ....common.needs.image_names import ImageName, is_loopback, names_outright
from ....common.text import clip
from ....common.units import format_duration, format_size
from ...system import files
from ...system.processes import spawn
from .address_guard import AddressGuard
from .failures import failure
from .logins import read_secrets

# A registry that sends nothing for this long counts as away.
SILENCE_SECONDS_MAX = 120.0
STEP_SECONDS_MAX = 2 * 3600.0
_PRINTED_BYTES_MAX = 64 * KIB
_RUNNABLE_ARCHITECTURES = {"x86_64": ("amd64", "386"), "aarch64": ("arm64", "arm")}


class Progress(Protocol):
    def check(self) -> None:
        """Raises if nobody wants the outcome any more."""

    def report(self, text: str) -> None: ...


class Unpacked(NamedTuple):
    size: int
    env: list[str]


class Puller:
    """It is thread-safe. Each method works in `scratch`, an empty folder that the caller removes."""

    def __init__(self, bwrap: bytes, prefixes: frozenset[str], auth_file: Path | None, bytes_max: int) -> None:
        found = {name: shutil.which(name) for name in ("skopeo", "umoci")}
        if absent := [name for name, path in found.items() if not path]:
            raise SetupError(
                f"--pull-images needs {' and '.join(absent)} on the PATH: "
                f"on Debian or Ubuntu, run `apt install {' '.join(absent)}`"
            )
        self._skopeo, self._umoci = (os.path.abspath(path or "") for path in found.values())
        self._bwrap = os.fsdecode(bwrap)
        self._prefixes = prefixes
        self._auth_file = auth_file.absolute() if auth_file else None
        self._bytes_max = bytes_max
        self.new_guard: Callable[[], AddressGuard] = AddressGuard
        self._secrets()

    def resolve(self, image: ImageName, scratch: Path, progress: Progress) -> str:
        """Returns the digest that the image's tag names now."""
        arguments = ["inspect", "--raw", *self._access(image, "--"), f"docker://{image}"]
        self._run(image, self._skopeo_with(scratch, arguments), scratch, "stdout", progress, is_remote=True)
        return "sha256:" + hashlib.sha256((scratch / "stdout").read_bytes()).hexdigest()

    def pull(self, image: ImageName, scratch: Path, progress: Progress) -> Unpacked:
        """Leaves the image's files in `scratch/image/root`."""

        def copy(source: str, target: str, *flags: str) -> None:
            command = self._skopeo_with(scratch, ["copy", "--quiet", *flags, source, target])
            self._run(image, command, scratch, target.split(":")[1], progress, is_remote=source.startswith("docker:"))

        copy(f"docker://{image}", "oci:layout:x", *self._access(image, "--src-"))
        progress.report("unpacking it")
        has_zstd, env = _read_layout(image, scratch / "layout")
        if has_zstd:
            # Debian 12's umoci reads no zstd, and its skopeo decompresses only into this other format.
            copy("oci:layout:x", "dir:plain", "--dest-decompress")
            files.remove(bytes(scratch / "layout"))
            copy("dir:plain", "oci:layout:x", "--dest-oci-accept-uncompressed-layers")
            files.remove(bytes(scratch / "plain"))
        (scratch / "image").mkdir()
        unpack = [self._umoci, "raw", "unpack", "--rootless", "--image", "layout:x", "image/root"]
        self._run(image, unpack, scratch, "image", progress, is_remote=False)
        files.remove(bytes(scratch / "layout"))
        self._check_size(image, size := _disk_bytes(scratch / "image", opens_folders=True))
        # Otherwise a power cut could leave an image whose files are empty, and nothing would ever notice.
        self._run(image, ["sync", "--file-system", "image"], scratch, "stdout", progress, is_remote=False)
        return Unpacked(size, env)

    def _secrets(self) -> list[str]:
        """The file is read again each time, because logins are rotated."""
        return read_secrets(self._auth_file) if self._auth_file else []

    def _skopeo_with(self, scratch: Path, arguments: list[str]) -> list[str]:
        # The policy is about signatures. Digests are verified whatever it says.
        return [self._skopeo, "--insecure-policy", "--tmpdir", str(scratch), *arguments]

    def _access(self, image: ImageName, prefix: str) -> list[str]:
        login = [f"{prefix}authfile", str(self._auth_file)] if self._auth_file else [f"{prefix}no-creds"]
        may_be_plain = is_loopback(image.host) and names_outright(self._prefixes, image)
        return [*login, f"{prefix}tls-verify=false"] if may_be_plain else login

    def _run(
        self, image: ImageName, command: list[str], scratch: Path, grows: str, progress: Progress, *, is_remote: bool
    ) -> None:
        """Runs one step, which writes to `grows` in `scratch`. bubblewrap ends it if the bot is killed."""
        secrets = self._secrets()
        with contextlib.ExitStack() as stack:
            guard = None
            if is_remote and not names_outright(self._prefixes, image):
                guard = stack.enter_context(contextlib.closing(self.new_guard()))
            options = ["--unshare-user", "--unshare-pid", "--die-with-parent"]
            options += ["--unshare-net"] if guard or not is_remote else []
            # A credential helper may keep a cache. Whatever reads the layers can write only to `scratch`.
            options += ["--bind" if is_remote else "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
            options += ["--bind", str(scratch), str(scratch), "--chdir", str(scratch)]
            stderr = stack.enter_context((scratch / "stderr").open("w+b"))
            process = spawn(
                [self._bwrap, *options, "--", *(guard.prefix if guard else ()), *command],
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context((scratch / "stdout").open("wb")),
                stderr=stderr,
                cwd=scratch,
                env=os.environ | {"TMPDIR": str(scratch)},
                pass_fds=[guard.descriptor] if guard else [],
            )
            try:
                self._watch(image, process, scratch / grows, progress, is_remote)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            if not process.returncode:
                return
            stderr.seek(max(stderr.seek(0, os.SEEK_END) - _PRINTED_BYTES_MAX, 0))
            printed = stderr.read().decode(errors="replace")
            if guard and (refusal := guard.explain(printed)):
                cure = f"If the name is right, start a bot with --pull-images {image.registry}"
                is_final = isinstance(refusal, NotReady)
                raise NotReady(f"cannot pull the image {image}: {refusal}. {cure}") if is_final else refusal
            raise failure(printed, process.returncode, image, secrets, is_remote=is_remote)

    def _watch(
        self, image: ImageName, process: "subprocess.Popen[bytes]", grows: Path, progress: Progress, is_remote: bool
    ) -> None:
        started_at = grew_at = time.monotonic()
        size, measure_at = 0, started_at + 1
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
                return
            progress.check()
            if (now := time.monotonic()) < measure_at:
                continue
            before, size = size, _disk_bytes(grows)
            # Measuring a large tree takes at most a tenth of the time.
            measure_at = now + max(1, 10 * (time.monotonic() - now))
            self._check_size(image, size)
            if size != before:
                grew_at = now
                progress.report(f"{format_size(size)} {'downloaded' if is_remote else 'unpacked'}")
            if is_remote and now - grew_at > SILENCE_SECONDS_MAX:
                raise Unavailable(f"{image.registry} has sent nothing for {format_duration(SILENCE_SECONDS_MAX)}")
            if now - started_at > STEP_SECONDS_MAX:
                raise MatchyardError(f"the pull of {image} took more than {format_duration(STEP_SECONDS_MAX)}")

    def _check_size(self, image: ImageName, size: int) -> None:
        if size > self._bytes_max:
            raise NotReady(f"the image {image} is larger than the bot's {format_size(self._bytes_max)} (--max-storage)")


def _read_layout(image: ImageName, layout: Path) -> tuple[bool, list[str]]:
    """Returns whether any layer is in zstd, and the image's ENV. skopeo has checked the digests and sizes."""

    def read(descriptor: Any) -> Any:
        return json.loads((layout / "blobs" / descriptor["digest"].replace(":", "/")).read_bytes())

    try:
        manifest = read(json.loads((layout / "index.json").read_bytes())["manifests"][0])
        config = read(manifest["config"])
        system, architecture = config["os"], config["architecture"]
        env = [text for text in (config.get("config") or {}).get("Env") or () if text.encode() and "\0" not in text]
        has_zstd = any(layer["mediaType"].endswith("zstd") for layer in manifest["layers"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise NotReady(f"{image} is not a container image: its configuration cannot be read") from None
    machine = platform.machine()
    if system != "linux" or architecture not in _RUNNABLE_ARCHITECTURES.get(machine, (architecture,)):
        built_for = clip(f"{system}/{architecture}")
        raise NotReady(f"the image {image} is for {built_for}, but the bot is linux/{machine}: state the action's ISA")
    return has_zstd, env


def _disk_bytes(top: Path, *, opens_folders: bool = False) -> int:
    """Counts hard links once. With `opens_folders`, it gives the owner access to any folder that lacks that."""
    shares = (
        files.footprint(status.st_size) / (1 if stat.S_ISDIR(status.st_mode) else status.st_nlink or 1)
        for status in _statuses(top, opens_folders)
    )
    return math.ceil(sum(shares))


def _statuses(top: Path, opens_folders: bool) -> Iterator[os.stat_result]:
    paths = [str(top)]
    while paths:
        with contextlib.suppress(OSError):
            status = os.lstat(path := paths.pop())
            yield status
            if stat.S_ISDIR(status.st_mode):
                if opens_folders and status.st_mode & 0o500 != 0o500:
                    os.chmod(path, status.st_mode | 0o500)
                paths += (f"{path}/{name}" for name in os.listdir(path))

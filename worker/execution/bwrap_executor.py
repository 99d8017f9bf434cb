"""The executor for `--sandbox bwrap` and `--image`, which shows a command the host's or an image's tools read-only."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import SetupError
from ...common.needs.run_settings import ROOT_PATH, RunSettings
from ..system.tree_paths import SymlinkEscape, TreeView
from .accounts import Account, Accounts
from .bubblewrap import Bubblewrap, BubblewrapExecutor, has_program_in
from .executor import Run, refusal
from .hiding import HiddenPaths
from .launcher_pool import LauncherPool
from .launching_executor import is_program
from .mounts import KERNEL_FOLDERS, Mounts, NoRoom, is_within
from .shared_files import SharedFiles

# Every action on every bot gets this same path, so that paths in outputs are reproducible.
MOUNT_POINT = b"/matchyard"
HOST_FOLDERS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "etc", "opt", "nix/store", "gnu/store", "snap")
_NOT_FROM_IMAGES = {b"dev", b"proc", b"sys", b"tmp", MOUNT_POINT[1:]}
_NAME_SERVICE_FILES = (b"resolv.conf", b"hosts")
# Runtimes and allocators read these folders to size themselves.
_SYS_FOLDERS = (
    b"/sys/devices/system/cpu",
    b"/sys/devices/system/node",
    b"/sys/kernel/mm/hugepages",
    b"/sys/kernel/mm/transparent_hugepage",
)


class ReadOnlyToolsExecutor(BubblewrapExecutor):
    """The input root is at MOUNT_POINT, unless the action names another place.

    `image` is an unpacked image, or None for the host's own folders. The paths in `extra` are shown too, and those in
    `private` are hidden.
    """

    name = "bwrap"
    keeps_workers = True

    def __init__(
        self,
        launchers: LauncherPool,
        bubblewrap: Bubblewrap,
        shared_files: SharedFiles,
        image: Path | None,
        extra: Sequence[Path],
        private: Sequence[Path],
    ) -> None:
        super().__init__(launchers, bubblewrap)
        self._shared_files = shared_files
        self._tools_root = os.fsencode(os.path.realpath(image)) if image else b""
        names = set(os.listdir(self._tools_root)) - _NOT_FROM_IMAGES if image else set(map(os.fsencode, HOST_FOLDERS))
        self._links: dict[bytes, bytes] = {}
        # This maps each path in the sandbox to the path on the host that is mounted there.
        self._sources: dict[bytes, bytes] = {}
        for name in sorted(names):
            if os.path.islink(source := self._tools_root + b"/" + name):
                self._links[b"/" + name] = os.readlink(source)
            elif os.path.exists(source):
                self._sources[b"/" + name] = os.path.realpath(source)
        self._has_var_tmp = b"var" not in names and all(path.absolute().parts[1:2] != ("var",) for path in extra)
        self._sources |= {os.fsencode(os.path.abspath(path)): os.fsencode(os.path.realpath(path)) for path in extra}
        if taken := self._sources.keys() & {b"/", b"/dev", b"/proc", b"/tmp", MOUNT_POINT}:
            raise SetupError(f"a sandbox has its own {min(taken).decode()}: give --sandbox-mount a folder within it")
        # In some images /etc is a symlink, and a file can be mounted only in the folder that it leads to.
        self._etc, tools = b"/etc", TreeView(self._tools_root, b"")
        with contextlib.suppress(SymlinkEscape):
            self._etc = tools.inside(tools.resolve((b"etc",)))
        self._hidden = HiddenPaths(self._sources, private, shows_etc=not image)

    def admit(self, settings: RunSettings) -> None:
        path = settings.root_path.encode()
        if path in (b"/", b"/tmp") or any(is_within(path, folder) for folder in KERNEL_FOLDERS):
            raise refusal(settings, ROOT_PATH, "a sandbox has its own: name another folder")

    def view(self, root: bytes, root_path: bytes) -> TreeView:
        return TreeView(root, root_path or MOUNT_POINT)

    def _accounts(self, run: Run) -> Accounts:
        return Accounts(self._tools_root)

    def _has_program(self, run: Run, path: bytes) -> bool:
        if is_within(path, run.view.seen_as):
            return has_program_in(run.view, path)
        return has_program_in(TreeView(self._tools_root, b""), path) if self._tools_root else is_program(path)

    def _mounts(self, run: Run, accounts: Accounts, account: Account) -> list[bytes]:
        root_path, tmp = run.view.seen_as, run.scratch + b"/tmp"
        read_only = Mounts(self._sources, self._links, hidden := self._hidden.on_host())
        for name, source in self._files_for_etc(run, accounts, account).items():
            # An image whose /etc is not a folder, or has too many entries to split, keeps its own files.
            with contextlib.suppress(NoRoom):
                read_only.show_file(source, os.path.join(self._etc, name))
        try:
            read_only.make_room(root_path)
        except NoRoom as error:
            raise refusal(run.settings, ROOT_PATH, f"{error}: name another folder") from None
        mounts = [b"--proc", b"/proc", b"--dev", b"/dev", b"--bind", tmp, b"/tmp"]
        if self._has_var_tmp:
            mounts += [b"--bind", tmp, b"/var/tmp"]
        for folder in (b"/sys",) if run.devices.nodes else _SYS_FOLDERS:
            mounts += [b"--ro-bind-try", folder, folder]
        mounts += read_only.options() + self._hidden.options(hidden, read_only)
        return [*mounts, b"--bind", run.view.root, root_path, b"--remount-ro", b"/"]

    def _files_for_etc(self, run: Run, accounts: Accounts, account: Account) -> dict[bytes, bytes]:
        """Maps each name that the bot replaces in /etc to the file that replaces it."""
        home = run.env.get(b"HOME", b"")
        home = home if re.fullmatch(rb"/[^:\n]*", home) else b"/tmp"
        contents = {b"passwd": accounts.password_file(account, home), b"group": accounts.group_file(account)}
        sources = {
            name: self._shared_files.file_with(data, run.scratch + b"/" + name) for name, data in contents.items()
        }
        if run.settings.network:
            paths = {name: b"/etc/" + name for name in _NAME_SERVICE_FILES}
            sources |= {name: os.path.realpath(path) for name, path in paths.items() if os.path.isfile(path)}
        return sources

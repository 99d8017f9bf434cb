"""The executor for `--sandbox rootfs`, where the input root is the command's whole file system."""

import contextlib
import os

from ...common.errors import BadRequest
from ...common.needs.run_settings import ROOT_PATH, RunSettings
from ..system import files
from ..system.tree_paths import TreeView
from .accounts import Account, Accounts
from .bubblewrap import BubblewrapExecutor, has_program_in
from .executor import Run, refusal
from .launcher import Report


class RootfsExecutor(BubblewrapExecutor):
    """The action has to bring every tool that it needs, because it sees nothing of the host."""

    name = "rootfs"

    def admit(self, settings: RunSettings) -> None:
        if settings.root_path not in ("", "/"):
            raise refusal(settings, ROOT_PATH, "this bot's sandbox always has the input root at /: use --sandbox bwrap")

    def view(self, root: bytes, root_path: bytes) -> TreeView:
        return TreeView(root, b"")

    def _accounts(self, run: Run) -> Accounts:
        return Accounts(run.view.root)

    def _has_program(self, run: Run, path: bytes) -> bool:
        return has_program_in(run.view, path)

    def _mounts(self, run: Run, accounts: Accounts, account: Account) -> list[bytes]:
        root = run.view.root
        mounts = [b"--bind", root, b"/", b"--proc", b"/proc", b"--dev", b"/dev"]
        if not os.path.lexists(root + b"/tmp"):
            mounts += [b"--bind", run.scratch + b"/tmp", b"/tmp"]
        made = []
        for name in (b"/proc", b"/dev", b"/tmp"):
            if not os.path.lexists(root + name):
                made.append(name)
            elif name != b"/tmp" and (os.path.islink(root + name) or not os.path.isdir(root + name)):
                raise BadRequest(f"the input root's {name.decode()} has to be a directory, or absent")
        files.write_file(run.scratch + b"/mount-points", b" ".join(made))
        return mounts

    def conclude(self, run: Run, report: Report) -> None:
        # The mount points that bubblewrap made must not appear among the command's outputs.
        with open(run.scratch + b"/mount-points", "rb") as made:
            for name in made.read().split():
                with contextlib.suppress(OSError):
                    os.rmdir(run.view.root + name)
        super().conclude(run, report)

"""A worker's process together with the folder that it works in.

The process may keep files and folders open, and write to them later. So nothing that was in its tree ever passes to
another tree or into the blob cache.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ...client.blobs import Blobs
from ...common.needs.run_settings import RunSettings
from ..checked_action import CheckedAction
from ..execution.executor import Cause, Ending, Run, RunControl
from ..execution.launching_executor import LaunchingExecutor
from ..inputs.directories import InputTree
from ..inputs.kept_trees import KeptTrees
from ..inputs.staged_tree import StagedTree
from ..outputs.declared import Output
from ..system.tree_paths import PathParts, SymlinkEscape, TreeView
from ..system.work_folder import WorkDir
from .failures import NeedsPlainRun, WorkerFailed
from .framing import FRAMINGS
from .process import WorkerProcess
from .requests import work_request

# This bounds what a worker can pile up in its /tmp.
REQUESTS_MAX = 1000


class WorkerKind(NamedTuple):
    """Two actions may share a worker only if all of this is equal."""

    # The server derives this from the instance, the user and Bazel's own key. The bot reports it as warm.
    key: str
    protocol: str
    arguments: tuple[bytes, ...]
    env: frozenset[tuple[bytes, bytes]]
    working_directory: PathParts
    tools: frozenset[object]
    # These include the image's name, the account, the network and the stated amounts.
    settings: RunSettings
    # A tag may have moved, so this is the digest of a pulled image.
    pulled_image: str
    # A sandbox hides the bot's secrets as they were at its start, and would show a file that has replaced one.
    hidden_files: Hashable


class Worker:
    """One thread at a time may use it. It starts its process at the first request, and again if that is unfit."""

    def __init__(self, kind: WorkerKind, executor: LaunchingExecutor, work_dir: WorkDir, trees: KeptTrees) -> None:
        self.kind = kind
        # Whatever has to outlast the process, such as the pin on its image, goes in here.
        self.holdings = contextlib.ExitStack()
        self._executor, self._work_dir, self._trees = executor, work_dir, trees
        self._tree: StagedTree | None = None
        self._process: WorkerProcess | None = None
        self._scratch = b""
        self._cwd_inode = 0

    @property
    def requests(self) -> int:
        return self._process.requests if self._process else 0

    @property
    def memory_bytes(self) -> int:
        return self._process.memory_bytes if self._process else 0

    @property
    def disk_bytes(self) -> int:
        return self._tree.inputs.disk_bytes if self._tree and self._tree.inputs else 0

    @property
    def is_fit(self) -> bool:
        return self._process is not None and self._process.is_fit and self.requests < REQUESTS_MAX

    def stage(self, inputs: InputTree, blobs: Blobs, check: Callable[[], None]) -> StagedTree:
        """Makes the worker's tree hold exactly `inputs`. The tools are the same, so they stay where they are."""
        if not self.is_fit:
            self._reset()
        is_used = self._tree is not None
        self._tree = tree = self._tree or self._trees.new_private_tree()
        try:
            tree.stage(inputs, blobs, check, with_spare_folders=False)
        except BaseException as error:
            self._reset()
            if is_used and isinstance(error, OSError):
                return self.stage(inputs, blobs, check)
            raise
        return tree

    def execute(self, action: CheckedAction, run: Run, control: RunControl) -> Ending:
        """Has the worker do what `run` describes, in the tree from `stage`."""
        assert self._tree and self._tree.inputs
        request = work_request(run.arguments, self._tree.inputs, run.view, run.cwd)
        if (inode := os.lstat(run.cwd).st_ino) != self._cwd_inode:
            self._end_process()  # Its working directory has been replaced.
        if self._process is None:
            self._scratch, self._cwd_inode = self._work_dir.new_path(), inode
            start = dataclasses.replace(run, arguments=list(self.kind.arguments), scratch=self._scratch)
            self._process = WorkerProcess(self._executor, start, FRAMINGS[self.kind.protocol], self._work_dir.run)
        process = self._process
        reply = process.ask(request, run, control)
        if process.may_have_survivors:
            raise WorkerFailed("a process of the worker cannot be killed")
        if reply is None:
            return Ending(cause=Cause.STOPPED, usage=process.usage, exit_code=137)
        if not reply.exit_code and action.outputs and not any(_exists(run.view, output) for output in action.outputs):
            process.kill()
            raise WorkerFailed("the worker reported a success, but made none of the outputs")
        if len(printed := reply.output.encode()) > run.limits.output_bytes:
            return Ending(cause=Cause.TOO_MUCH_OUTPUT, usage=process.usage)
        try:
            with open(run.stderr, "ab") as stderr:
                stderr.write(printed)
        except OSError as error:
            raise NeedsPlainRun(f"the worker's output cannot be saved: {error.strerror}") from None
        return Ending(cause=Cause.EXITED, usage=process.usage, exit_code=reply.exit_code)

    def tidy(self) -> bool:
        """Removes what the last request has left in the tree. Returns whether the worker is worth keeping."""
        with contextlib.suppress(OSError):
            if self._tree and self.is_fit:
                self._tree.remove_leftovers()
                return True
        return False

    def close(self) -> None:
        with self.holdings:
            self._reset()

    def _end_process(self) -> None:
        if self._process:
            self._process.kill()
        if self._scratch:
            self._work_dir.remove_later(self._scratch)
        self._process, self._scratch = None, b""

    def _reset(self) -> None:
        self._end_process()
        if self._tree:
            self._tree.close()
            self._work_dir.remove_later(self._tree.home)
        self._tree = None


def _exists(view: TreeView, output: Output) -> bool:
    try:
        return os.path.lexists(b"/".join([view.resolve(output.parts[:-1]), *output.parts[-1:]]))
    except (SymlinkEscape, OSError):
        return False

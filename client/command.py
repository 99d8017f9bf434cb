"""Defines `Command`, which says what to run, and turns commands into the Actions and blobs that a server needs."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from pathlib import Path

from ..common.errors import BadRequest
from ..common.needs.run_settings import GRACE_SECONDS_MAX
from ..common.needs.vocabulary import GRACE
from ..common.text import checked_text, clip
from ..common.units import DURATION_MAX_SECONDS
from ..protos import remote_execution_pb2 as re_pb
from ..storage.digests import EMPTY, SHA256, Digest, Function
from .blobs import Blobs, Source
from .connection import Connection
from .durations import Duration, to_seconds
from .inputs import InputTrees
from .needs import Needs, pairs, platform, several, without


@dataclass(frozen=True)
class Command:
    """Holds a program, its arguments and everything else that decides its result. No shell reads the arguments."""

    arguments: Sequence[str]
    _: KW_ONLY
    # It starts in a copy of this folder, which may be a local one or a stored one. None is an empty folder.
    # Several folders are merged, and it is an error if they have different things at one path.
    inputs: Path | str | Digest | Sequence[Path | str | Digest] | None = None
    # These files and folders are kept. Their paths are relative to that folder.
    outputs: Sequence[str] = ()
    needs: Needs = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # It may run for this many seconds. None is the server's default.
    timeout: Duration | None = None
    # If it is stopped, it has this many seconds between SIGTERM and SIGKILL. None is the bot's default.
    grace: Duration | None = None
    # If this is set, an earlier identical run may answer for it, and its own result is stored for later ones.
    cache: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.arguments, str):
            raise BadRequest("a command is a list of words: for a shell's line, write ['sh', '-c', LINE]")
        object.__setattr__(self, "arguments", tuple(several(self.arguments)))
        object.__setattr__(self, "outputs", tuple(sorted({output_path(path) for path in several(self.outputs)})))
        object.__setattr__(self, "needs", tuple(pairs(self.needs)))
        if not self.arguments or not self.arguments[0]:
            raise BadRequest("the command is empty: name a program to run")
        for name, value in self.env.items():
            if not checked_text(name) or "=" in name:
                raise BadRequest(f"'{clip(name)}' is not a name for an environment variable")
            checked_text(value, f"the value of {clip(name)}")
        if self.timeout is not None:
            object.__setattr__(self, "timeout", check_seconds(self.timeout, "a timeout"))
        if self.grace is not None:
            object.__setattr__(self, "grace", grace := to_seconds(self.grace))
            if not 0 <= grace <= GRACE_SECONDS_MAX:
                raise BadRequest(f"a grace is from 0 to {GRACE_SECONDS_MAX:,.0f} s, not {grace:g} s")


def check_seconds(seconds: Duration, what: str) -> float:
    """Checks a time limit. It refuses 0, which on the wire means no limit, as nobody who writes 0 would expect."""
    seconds = to_seconds(seconds)
    if not 0.001 <= seconds <= DURATION_MAX_SECONDS:
        bound = "under 100 years" if seconds > 1 else "at least 1 ms"
        raise BadRequest(f"{what} is {bound}, not {seconds:g} s")
    return seconds


def output_path(path: str) -> str:
    normal = posixpath.normpath(path)
    if not path or normal.startswith("/") or normal.partition("/")[0] == "..":
        raise BadRequest(f"output '{clip(path)}' has to be a relative path within the command's folder")
    return normal


def _needs_with_grace(command: Command) -> Needs:
    if command.grace is None:
        return command.needs
    return [*without(pairs(command.needs), [GRACE]), (GRACE, f"{round(to_seconds(command.grace), 3):.10g}")]


class Upload:
    """Collects and sends the blobs of some actions. A folder that several of them share is scanned once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sources: dict[Function, dict[Digest, Source]] = {}
        self._inputs = InputTrees(connection, self._sources)

    def add(self, command: Command) -> Digest:
        """Returns the digest of the command's Action."""
        root, needs = self._inputs.root(command.inputs), platform(_needs_with_grace(command))
        message = re_pb.Command(arguments=command.arguments, output_paths=command.outputs, platform=needs)
        for name, value in sorted(command.env.items()):
            message.environment_variables.add(name=name, value=value)
        if command.outputs:
            # With the Directory blobs stored too, an output's digest can be the next job's input.
            message.output_directory_format = re_pb.Command.TREE_AND_DIRECTORY
        action = re_pb.Action(
            command_digest=self._add_message(message, root.function).to_proto(),
            input_root_digest=root.to_proto(),
            do_not_cache=not command.cache,
            platform=needs,
        )
        if command.timeout is not None:
            action.timeout.FromTimedelta(timedelta(seconds=to_seconds(command.timeout)))
        return self._add_message(action, root.function)

    def add_dummy(self, needs: Needs) -> Digest:
        """Adds an action that does nothing. Its empty Command and its empty input root are both the empty blob."""
        empty = EMPTY[SHA256].to_proto()
        action = re_pb.Action(command_digest=empty, input_root_digest=empty, do_not_cache=True)
        action.platform.properties.extend(platform(needs).properties)
        return self._add_message(action, SHA256)

    def send(self) -> None:
        """Uploads what the server lacks, so calling it again restores blobs that were evicted."""
        for function, sources in self._sources.items():
            Blobs(self._connection, function=function).upload(sources)

    def is_incomplete(self) -> bool:
        """Says whether the server lacks any blob that `send` would upload."""
        return any(
            Blobs(self._connection, function=function).find_missing(sources)
            for function, sources in self._sources.items()
        )

    def _add_message(self, message: re_pb.Action | re_pb.Command, function: Function) -> Digest:
        data = message.SerializeToString(deterministic=True)
        digest = Digest.of(data, function)
        self._sources.setdefault(function, {})[digest] = data
        return digest

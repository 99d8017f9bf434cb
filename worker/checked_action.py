"""Reads an Action and its Command into checked values, so that the rest of the bot need not check them again."""

from collections.abc import Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from ..common.errors import BadRequest
from ..common.limits import ACTION_TIMEOUT_DEFAULT_SECONDS
from ..common.needs.run_settings import RunSettings, read_run_settings, untranslated
from ..common.text import clip
from ..protos import remote_execution_pb2 as re_pb
from .outputs.declared import Output, declared_outputs
from .system.tree_paths import PathParts, normalize


@dataclass(frozen=True, kw_only=True)
class CheckedAction:
    """What an action asks the bot to do."""

    command: re_pb.Command
    arguments: list[bytes]
    env: dict[bytes, bytes]
    working_directory: PathParts
    outputs: list[Output]
    timeout: float
    settings: RunSettings


def check_action(
    action: re_pb.Action, command_data: bytes, resolved: Sequence[tuple[str, str]] | None = None
) -> CheckedAction:
    """`resolved` holds the action's platform properties as the server has read them, if the lease has that."""
    try:
        command = re_pb.Command.FromString(command_data)
    except DecodeError:
        raise BadRequest("the action's command_digest names a blob that is not a Command") from None
    arguments = [argument.encode() for argument in command.arguments]
    if any(b"\0" in argument for argument in arguments):
        raise BadRequest("an argument of the command has a NUL character")
    if arguments and not arguments[0]:
        raise BadRequest("the command's first argument, the program, is empty")
    for variable in command.environment_variables:
        if not variable.name or "=" in variable.name or "\0" in variable.name + variable.value:
            raise BadRequest(f"the variable '{clip(variable.name)}' has an empty name, an = in its name, or a NUL")
    properties = [(entry.name, entry.value) for entry in action.platform.properties or command.platform.properties]
    working_directory = normalize((), command.working_directory, "the working directory")
    timeout = action.timeout.seconds + action.timeout.nanos / 1e9
    if timeout < 0:
        raise BadRequest("the action's timeout is negative")
    return CheckedAction(
        command=command,
        arguments=arguments,
        env={variable.name.encode(): variable.value.encode() for variable in command.environment_variables},
        working_directory=working_directory,
        outputs=declared_outputs(command, working_directory),
        timeout=timeout or ACTION_TIMEOUT_DEFAULT_SECONDS,
        settings=read_run_settings(untranslated(properties) if resolved is None else resolved),
    )

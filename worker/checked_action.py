"""An Action and its Command, read into checked values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from ..common.errors import BadRequest, MatchyardError, SetupError
from ..common.limits import ACTION_TIMEOUT_DEFAULT_SECONDS, KIB
from ..common.needs.run_settings import RunSettings, read_run_settings, untranslated
from ..common.text import clip
from ..protos import remote_execution_pb2 as re_pb
from .devices.attached import variable_name
from .outputs.collector import Output, declared_outputs
from .system.tree_paths import Parts, normalize

SECRET_BYTES_MAX = 64 * KIB


@dataclass(frozen=True, kw_only=True)
class Plan:
    command: re_pb.Command
    arguments: list[bytes]
    env: dict[bytes, bytes]
    working_directory: Parts
    outputs: list[Output]
    timeout: float
    settings: RunSettings


def read_plan(action: re_pb.Action, command_data: bytes, resolved: Sequence[tuple[str, str]] | None = None) -> Plan:
    """`resolved` is the server's reading of the platform, if the lease brought one."""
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
    return Plan(
        command=command,
        arguments=arguments,
        env={variable.name.encode(): variable.value.encode() for variable in command.environment_variables},
        working_directory=working_directory,
        outputs=declared_outputs(command, working_directory),
        timeout=timeout or ACTION_TIMEOUT_DEFAULT_SECONDS,
        settings=read_run_settings(untranslated(properties) if resolved is None else resolved),
    )


def read_secret(name: str, path: Path) -> bytes:
    """Without the line ending that an editor adds. No message quotes it."""
    try:
        with path.open("rb") as file:
            value = file.read(SECRET_BYTES_MAX + 1)
    except OSError as error:
        raise SetupError(f"cannot read the secret {name} from {path}: {error.strerror}") from None
    if len(value) > SECRET_BYTES_MAX or b"\0" in value:
        raise SetupError(f"the secret {name} in {path} is over {SECRET_BYTES_MAX // KIB} KiB or has a NUL byte")
    return value.removesuffix(b"\n").removesuffix(b"\r")


def secret_variables(plan: Plan, held: Mapping[str, Path]) -> dict[bytes, bytes]:
    """Read for each action, so that a file can be replaced while the bot runs."""
    try:
        names = [name for name in plan.settings.secrets if name in held]
        return {variable_name("MATCHYARD_SECRET_", name).encode(): read_secret(name, held[name]) for name in names}
    except SetupError as error:
        raise MatchyardError(str(error)) from None

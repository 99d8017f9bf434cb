"""An Action and its Command, read into checked values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from ..common.errors import BadRequest, MatchyardError, SetupError
from ..common.limits import ACTION_TIMEOUT_DEFAULT_SECONDS, KIB
from ..common.text import clip
from ..common.units import quantity
from ..protos import dialect
from ..protos import remote_execution_pb2 as re_pb
from .devices import variable_name
from .host import IMAGE, MEMORY, SECRET
from .outputs import Output, declared_outputs
from .paths import Parts, normalize

SECRET_BYTES_MAX = 64 * KIB
# bubblewrap takes no higher id.
_ID_MAX = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Plan:
    command: re_pb.Command
    arguments: list[bytes]
    env: dict[bytes, bytes]
    working_directory: Parts
    outputs: list[Output]
    timeout: float
    image: str
    wants_network: bool
    uid: int | None
    gid: int | None
    memory_bytes: int
    secrets: list[str]


def read_plan(action: re_pb.Action, command_data: bytes) -> Plan:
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
    last = dict(properties)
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
        image=last.get(IMAGE, ""),
        wants_network=any(dialect.wants_network(key, value) for key, value in properties),
        uid=_id(last, "unixUID"),
        gid=_id(last, "unixGID"),
        memory_bytes=int(quantity(last.get(MEMORY, "")) or 0),
        # Only a secret that is named is given: `secret=*` and `secret=!x` name none.
        secrets=[
            name.strip()
            for key, value in properties
            if key == SECRET
            for name in re.split("[&|]", value.removeprefix("="))
        ],
    )


def _id(properties: Mapping[str, str], key: str) -> int | None:
    if (text := properties.get(key)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _ID_MAX):
        raise BadRequest(f"{key}={clip(text)} is not a number from 0 to {_ID_MAX}")
    return int(text)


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
        names = [name for name in plan.secrets if name in held]
        return {variable_name("MATCHYARD_SECRET_", name).encode(): read_secret(name, held[name]) for name in names}
    except SetupError as error:
        raise MatchyardError(str(error)) from None

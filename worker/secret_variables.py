"""Reads the bot's secret files, and turns those that an action asks for into environment variables."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ..common.errors import MatchyardError, SetupError
from ..common.limits import KIB
from .devices.attached import variable_name

SECRET_BYTES_MAX = 64 * KIB


def read_secret(name: str, path: Path) -> bytes:
    """Returns the file's contents without the line ending that an editor adds. No error quotes the secret."""
    try:
        with path.open("rb") as file:
            value = file.read(SECRET_BYTES_MAX + 1)
    except OSError as error:
        raise SetupError(f"cannot read the secret {name} from {path}: {error.strerror}") from None
    if len(value) > SECRET_BYTES_MAX or b"\0" in value:
        raise SetupError(f"the secret {name} in {path} is over {SECRET_BYTES_MAX // KIB} KiB or has a NUL byte")
    return value.removesuffix(b"\n").removesuffix(b"\r")


def secret_variables(wanted: Iterable[str], held: Mapping[str, Path]) -> dict[bytes, bytes]:
    """The files are read again for each action, so that a secret can be replaced while the bot runs."""
    try:
        names = [name for name in wanted if name in held]
        return {variable_name("MATCHYARD_SECRET_", name).encode(): read_secret(name, held[name]) for name in names}
    except SetupError as error:
        raise MatchyardError(str(error)) from None

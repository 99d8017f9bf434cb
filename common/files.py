"""Reading a small file that a user has named."""

from pathlib import Path

from .errors import SetupError
from .limits import MIB


def read_limited(path: Path, bytes_max: int, *, name: str = "", lead: str = "") -> bytes:
    """Its errors start with `lead`, and call the file `name`, or else by its path."""
    try:
        with path.open("rb") as file:
            data = file.read(bytes_max + 1)
    except OSError as error:
        raise SetupError(f"{lead}cannot read {name or path}: {error.strerror}") from None
    if len(data) > bytes_max:
        raise SetupError(f"{lead}{name or path} is over the limit of {bytes_max / MIB:g} MiB")
    return data

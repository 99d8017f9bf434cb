"""Reads a small file that a user has named, with a limit on its size."""

from pathlib import Path

from .errors import SetupError
from .limits import MIB


def read_limited(path: Path, bytes_max: int, *, name: str = "", lead: str = "") -> bytes:
    """Returns the file's bytes. An error's message starts with `lead`, and calls the file `name` if that is given."""
    try:
        with path.open("rb") as file:
            data = file.read(bytes_max + 1)
    except OSError as error:
        raise SetupError(f"{lead}cannot read {name or path}: {error.strerror}") from None
    if len(data) > bytes_max:
        raise SetupError(f"{lead}{name or path} is over the limit of {bytes_max / MIB:g} MiB")
    return data

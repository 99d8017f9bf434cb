"""What a bot tells the server about how it runs commands, so that it is given only actions that it can honour."""

from ..protos import dialect
from .execution.images import Sandboxes


def ability_configs(sandboxes: Sandboxes) -> list[tuple[str, str]]:
    """Entries for `Worker.configs`."""
    return [(dialect.REVISION, dialect.CURRENT_REVISION), (dialect.SANDBOX, sandboxes.default.name)]

"""Names each request that queues work, so that it is safe to send again when its outcome is not known."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from ..common.errors import BadRequest, Code, MatchyardError
from ..common.text import clip
from .connection import Connection, Unreachable

REQUEST_ID_CHARS_MAX = 128


def request_id_or_new(given: str) -> str:
    if given and not re.fullmatch(rf"[!-~]{{1,{REQUEST_ID_CHARS_MAX}}}", given):
        raise BadRequest(
            f"'{clip(given)}' is not a request id: write up to {REQUEST_ID_CHARS_MAX} ASCII characters, with no spaces"
        )
    return given or uuid.uuid4().hex


@contextmanager
def naming_unknown_outcome(connection: Connection, request_id: str) -> Iterator[None]:
    """Adds the id to an error after which the server may have taken the request. The error keeps its type."""
    try:
        yield
    except MatchyardError as error:
        has_one_address = "," not in connection.remote.address
        was_never_sent = isinstance(error, Unreachable) and not connection.has_answered and has_one_address
        if error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED) and not was_never_sent:
            error.request_id = request_id
            error.args = (
                f"{error}. The outcome is unknown: to repeat this without running anything twice, "
                f"add --request-id {request_id}",
            )
        raise

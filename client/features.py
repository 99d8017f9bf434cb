"""Asks the server what it can do. An older one would silently ignore the fields that it does not know."""

from google.protobuf.empty_pb2 import Empty

from ..common.errors import Unimplemented
from .connection import Connection
from .logs import JOBS


def has_feature(connection: Connection, name: str) -> bool:
    try:
        return name in connection.call(JOBS, "GetFeatures", Empty()).names
    except Unimplemented:
        return False


def require(connection: Connection, name: str, what: str) -> None:
    """`what` is the flag, or the words for what the user asked."""
    if not has_feature(connection, name):
        raise Unimplemented(f"the server is too old for {what}: upgrade it")

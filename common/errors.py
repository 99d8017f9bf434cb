"""Defines an exception for every failure that is not a bug.

Each one has a gRPC status code. The server sends that code, and the client raises the same exception again.
"""

from enum import IntEnum


class Code(IntEnum):
    """These are gRPC's status codes, for modules that must not import grpc."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class MatchyardError(Exception):
    """The message is one line for a person. It names the cause and, where there is one, the cure."""

    code = Code.INTERNAL
    # The client sets this if the request may have queued work. Repeating it with this id queues nothing twice.
    request_id = ""


class BadRequest(MatchyardError):
    """The caller has to change what it sent."""

    code = Code.INVALID_ARGUMENT


class NotFound(MatchyardError):
    code = Code.NOT_FOUND


class Denied(MatchyardError):
    code = Code.PERMISSION_DENIED


class Unauthenticated(MatchyardError):
    code = Code.UNAUTHENTICATED


class Exhausted(MatchyardError):
    """A limit or the disk is full for now."""

    code = Code.RESOURCE_EXHAUSTED


class NotReady(MatchyardError):
    """The request is well formed, but something else has to change first."""

    code = Code.FAILED_PRECONDITION


class Aborted(MatchyardError):
    code = Code.ABORTED


class OutOfRange(MatchyardError):
    code = Code.OUT_OF_RANGE


class Unimplemented(MatchyardError):
    code = Code.UNIMPLEMENTED


class Unavailable(MatchyardError):
    """Trying again later may work."""

    code = Code.UNAVAILABLE


class TimedOut(MatchyardError):
    code = Code.DEADLINE_EXCEEDED


class Damaged(MatchyardError):
    """Bytes do not match their digest."""

    code = Code.DATA_LOSS


class SetupError(MatchyardError):
    """Something on this machine is wrong, such as a path, a port, a flag or a file. A server never sends this."""


class NeverFits(Exhausted):
    """A blob is larger than the whole store, so waiting for room cannot help."""


class MessageTooLarge(Exhausted):
    """gRPC refused a message for its size, at the sender or at the receiver."""


class ProxyError(Unavailable):
    """A proxy answered in the server's place, as one does while the server or its route is away."""


class ProxyTooLarge(NotReady):
    """A proxy refused a request for its size, and will do so until its limit is raised."""


# This lists only the direct subclasses, so that no status from a server is taken for a proxy's answer.
_BY_CODE = {kind.code: kind for kind in MatchyardError.__subclasses__() if kind is not SetupError}


def error_for(code: int, message: str) -> MatchyardError:
    """Returns the exception for a status that came over the wire."""
    error = _BY_CODE.get(Code(code), MatchyardError)(message)
    error.code = Code(code)
    return error

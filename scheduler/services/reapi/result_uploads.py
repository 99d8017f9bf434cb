"""What the upload services do differently for a bot that brings a result."""

from functools import partial

from ....common.errors import Exhausted, MatchyardError, NeverFits, NotReady, Unavailable
from ....protos import dialect
from ....storage.server import Purpose, PurposeOf
from ...engine import ResultWriters
from ...transport.call import Call


def purpose_of(writers: ResultWriters, call: Call) -> PurposeOf:
    return partial(_purpose, writers, call)


def _purpose(writers: ResultWriters, call: Call) -> Purpose:
    return writers.purpose(call, (call.header(dialect.RESULT_HEADER) or b"").decode(errors="replace"))


def refusal(error: Exhausted, writers: ResultWriters, call: Call) -> MatchyardError:
    """Returns what to tell the caller when there is no room.

    On RESOURCE_EXHAUSTED, a bot that is not our latest gives its result up, and the command runs again. It waits on
    UNAVAILABLE, and ends the job on FAILED_PRECONDITION.
    """
    if not _purpose(writers, call):
        return error
    return NotReady(f"an output cannot be stored: {error}") if isinstance(error, NeverFits) else Unavailable(str(error))

"""A build's record while its events arrive, with what has changed since it was last stored."""

from collections.abc import MutableMapping

from ....common.limits import MIB
from ....common.units import format_size
from ....protos import build_records_pb2, builds_pb2
from ...database.builds.rows import Item, Kind
from ..redaction import Secrets
from ..tool_text import mended

FAILURES_MAX = 20
MESSAGE_CHARS_MAX = 2000
BYTES_MAX = {Kind.TARGET: 32 * MIB, Kind.TEST: 32 * MIB, Kind.FILE_SET: 48 * MIB, Kind.CONSOLE: 16 * MIB}
_ROW_BYTES = 60
_KIND_WORDS = {Kind.TARGET: "targets", Kind.TEST: "tests", Kind.FILE_SET: "outputs", Kind.CONSOLE: "console lines"}


class Draft:
    def __init__(self, record: build_records_pb2.BuildRecord, details: builds_pb2.BuildDetails) -> None:
        self.record, self.build, self.details = record, record.build, details
        self.secrets = Secrets(record.salt, record.secret_words)
        self.has_new_details = False
        self.stored: dict[tuple[Kind, bytes], bytes] = {}  # The items that the events at hand may change.
        self.changed: dict[tuple[Kind, bytes], Item] = {}

    def get(self, kind: Kind, name: bytes) -> bytes:
        item = self.changed.get((kind, name))
        return item.record if item else self.stored.get((kind, name), b"")

    def put(self, item: Item) -> bool:
        """Returns false if the item was dropped, because the build has too much of its kind."""
        before = self.get(item.kind, item.name)
        growth = len(item.record) - len(before) + (0 if before else _ROW_BYTES + 2 * len(item.name))
        size = self.record.sizes[item.kind] + growth
        # A target or a test that is there may still get its result.
        if (limit := BYTES_MAX.get(item.kind)) and size > (limit + limit // 4 if before else limit):
            self.note(f"Some {_KIND_WORDS[item.kind]} are left out, because they took over {format_size(limit)}.")
            return False
        self.record.sizes[item.kind] = size
        self.changed[item.kind, item.name] = item
        return True

    def note(self, sentence: str) -> None:
        if sentence not in self.build.notes:
            self.build.notes.append(sentence)

    def text(self, text: str, chars_max: int = MESSAGE_CHARS_MAX) -> str:
        """Text that may hold secrets. It is cut only after they are gone, so that no half of one stays."""
        return text and mended(self.secrets.redact(mended(text, 2 * chars_max + 2000)), chars_max)

    def add_failure(self, failure: builds_pb2.BuildFailure) -> None:
        if len(self.details.failures) < FAILURES_MAX:
            self.details.failures.append(failure)
            self.has_new_details = True


def recount(counts: MutableMapping[str, int], before: str, after: str) -> None:
    """Moves one target or test from a status to another. `before` is empty for a new one."""
    if counts.get(before, 0) > 1:
        counts[before] -= 1
    else:
        counts.pop(before, None)
    counts[after] = counts.get(after, 0) + 1

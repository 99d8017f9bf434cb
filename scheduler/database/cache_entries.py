"""Reads and deletes the action cache's entries by what they are, for an operator."""

from collections.abc import Sequence
from typing import NamedTuple

from ...protos import remote_execution_pb2 as re_pb
from ...protos.cache_pb2 import CacheEntry, PurgeEntriesRequest
from . import large_results
from .connections import Session
from .large_results import RESULT

ROWS_PER_STEP = 500


class Step(NamedTuple):
    chosen: dict[bytes, CacheEntry]  # By key.
    unknown: int  # How many more may pass the filter, but do not say.
    last_key: bytes | None  # None at the table's end.


def _entry(source: bytes | None, stored_at: float | None, used_at: float, result: bytes | None) -> CacheEntry:
    entry = CacheEntry(stored_at=stored_at or 0, used_at=used_at)
    if source is None:
        entry.source.is_unknown = True
        entry.source.bot = re_pb.ActionResult.FromString(result or b"").execution_metadata.worker
    else:
        entry.source.MergeFromString(source)
    return entry


def get(session: Session, key: bytes) -> CacheEntry | None:
    for row in session.execute(f"SELECT source, stored_at, used_at, {RESULT} FROM action_cache WHERE key = ?", [key]):
        entry = _entry(*row)
        entry.result.MergeFromString(row[-1])
        return entry
    return None


def _verdicts(entry: CacheEntry, wanted: PurgeEntriesRequest) -> list[bool | None]:
    """None where the entry does not say."""
    source = entry.source
    verdicts: list[bool | None] = [not wanted.bots or source.bot in wanted.bots]
    for values, value in ((wanted.instance_names, source.instance_name), (wanted.writers, source.writer)):
        if values:
            verdicts.append(None if source.is_unknown else value in values)
    # The first format has only the last use, which is no earlier than the storing.
    latest, if_exact = entry.stored_at or entry.used_at, bool(entry.stored_at) or None
    if wanted.since:
        verdicts.append(latest >= wanted.since and if_exact)
    if wanted.until and latest > wanted.until:
        verdicts.append(False if entry.stored_at else None)
    return verdicts


def choose(session: Session, wanted: PurgeEntriesRequest, after: bytes) -> Step:
    rows = session.execute(
        f"SELECT key, source, stored_at, used_at FROM action_cache WHERE key > ? ORDER BY key LIMIT {ROWS_PER_STEP}",
        [after],
    )
    chosen, unknown = {}, 0
    for key, *row in rows:
        is_in_result = row[0] is None and wanted.bots
        entry = (get(session, key) if is_in_result else None) or _entry(row[0], row[1], row[2], None)
        entry.ClearField("result")
        if False not in (verdicts := _verdicts(entry, wanted)):
            if wanted.include_unknown or None not in verdicts:
                chosen[key] = entry
            else:
                unknown += 1
    return Step(chosen, unknown, rows[-1][0] if len(rows) == ROWS_PER_STEP else None)


def delete(session: Session, keys: Sequence[bytes]) -> int:
    among = f"key IN ({','.join('?' * len(keys))})"
    hashes = session.execute(f"SELECT result_hash FROM action_cache WHERE {among}", keys)
    session.execute(f"DELETE FROM action_cache WHERE {among}", keys)
    large_results.delete_unused(session, (result_hash for (result_hash,) in hashes))
    return len(hashes)

"""Stores each large ActionResult once, however many jobs and cache entries have it.

A row of `jobs` or `action_cache` then has an empty `result`, and names the large one in `result_hash`.
"""

from collections.abc import Collection, Iterable
from hashlib import sha256
from typing import Any

from ...common.limits import KIB
from .connections import Session, insert

LARGE_BYTES_MIN = 2 * KIB

# Expressions over a row of either table.
RESULT = "coalesce((SELECT large.result FROM large_results AS large WHERE hash = result_hash), result)"
LARGE_BYTES = "coalesce((SELECT length(large.result) FROM large_results AS large WHERE hash = result_hash), 0)"
# Expressions over a row of `large_results`.
IS_IN_HISTORY = "EXISTS (SELECT 1 FROM jobs WHERE result_hash = hash)"
IS_UNUSED = f"NOT {IS_IN_HISTORY} AND NOT EXISTS (SELECT 1 FROM action_cache WHERE result_hash = hash)"

# This writes nothing, but PostgreSQL locks the row. So no replica deletes a result that another is about to use.
_LOCK = "ON CONFLICT (hash) DO UPDATE SET hash = excluded.hash WHERE FALSE"


def store(session: Session, rows: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Each row ends with a result or None. Returns the rows with `result` and `result_hash` in its place."""
    large, stored = {}, []
    for row in rows:
        if (result := row[-1]) is None or len(result) < LARGE_BYTES_MIN:
            stored.append((*row, None))
        else:
            large[result_hash := sha256(result).digest()] = result
            stored.append((*row[:-1], b"", result_hash))
    insert(session, "large_results", sorted(large.items()), _LOCK)
    return stored


def among(hashes: Collection[bytes]) -> str:
    return f"hash IN ({','.join('?' * len(hashes))})"


def delete_unused(session: Session, hashes: Iterable[bytes | None]) -> None:
    """Deletes those of the results that nothing has any more."""
    if named := sorted(set(filter(None, hashes))):
        insert(session, "large_results", [(one, b"") for one in named], _LOCK)
        session.execute(f"DELETE FROM large_results WHERE {among(named)} AND {IS_UNUSED}", named)

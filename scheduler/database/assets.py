"""Reads, writes and trims the table of assets' names."""

from collections.abc import Sequence

from .connections import Session, insert

ROWS_PER_STEP = 500
_BYTES = "120 + length(record)"


def _among(keys: Sequence[bytes]) -> str:
    return f"key IN ({','.join('?' * len(keys))})"


def look_up(session: Session, keys: Sequence[bytes]) -> dict[bytes, tuple[float, bytes]]:
    """The time of last use and the record of each that exists."""
    rows = session.execute(f"SELECT key, used_at, record FROM assets WHERE {_among(keys)}", keys)
    return {key: (used_at, record) for key, used_at, record in rows}


def store(session: Session, keys: Sequence[bytes], record: bytes, now: float) -> None:
    replace = "ON CONFLICT (key) DO UPDATE SET used_at = excluded.used_at, record = excluded.record"
    insert(session, "assets (key, used_at, record)", [(key, now, record) for key in sorted(set(keys))], replace)


def note_use(session: Session, key: bytes, now: float) -> None:
    session.execute("UPDATE assets SET used_at = ? WHERE key = ?", [now, key])


def total_size(session: Session) -> int:
    return int(session.execute(f"SELECT coalesce(sum({_BYTES}), 0) FROM assets")[0][0])


def delete_oldest(session: Session, used_before: float, size_wanted: float) -> int:
    """Deletes some of the least recently used. Returns their size."""
    select = f"SELECT key, {_BYTES} FROM assets WHERE used_at < ? ORDER BY used_at LIMIT {ROWS_PER_STEP}"
    keys, deleted = [], 0
    for key, size in session.execute(select, [used_before]):
        if deleted < size_wanted:
            keys.append(key)
            deleted += size
    if keys:
        session.execute(f"DELETE FROM assets WHERE {_among(keys)}", keys)
    return deleted

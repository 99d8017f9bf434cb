"""Reads, writes and deletes the rows of one build.

A build has a row in `builds`, and its parts are rows of `build_items`. Names are stored as bytes, because PostgreSQL's
text cannot hold every character.
"""

from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

from ....common.errors import Unavailable
from ....common.limits import MIB
from ..connections import Session, insert, listed
from ..job_index import label

ITEMS_DELETED_PER_STEP = 500
ITEM_BYTES_PER_QUERY = 2 * MIB


class Kind(IntEnum):
    """These numbers are stored."""

    TARGET = 1  # A TargetRecord, named by its label.
    TEST = 2  # A TestList, named by its label.
    FILE_SET = 3  # A NamedSetOfFiles, named by its id.
    CONSOLE = 4  # Text, named by the offset of its end.
    CONSOLE_TAIL = 5  # The lines that the tool may still erase.
    DETAILS = 6  # A BuildDetails.


class Item(NamedTuple):
    kind: Kind
    name: bytes
    record: bytes
    status: int | None = None  # Of a target or a test.
    ran_at: float | None = None  # Of a test that has ended, and did not come from a cache.


class BuildRow(NamedTuple):
    key: int
    name: int  # This, `instance`, `user` and `branch` are labels.
    instance: int
    user: int
    branch: int
    commit: bytes  # In lower case.
    status: int
    started_at: float
    heard_until: float  # After this, a build that has not ended counts as disconnected.
    last_number: int
    size: int
    record: bytes  # A BuildRecord.


COLUMNS = (
    "key, name, instance, user_label, branch, commit_id, status, started_at, heard_until, last_number, size, record"
)
_REPLACE_BUILD = ", ".join(f"{column} = excluded.{column}" for column in COLUMNS.split(", ")[3:])
_REPLACE_ITEM = ", ".join(f"{column} = excluded.{column}" for column in ("record", "status", "ran_at"))


def build_key(instance: str, build_id: str) -> int:
    return label("build", f"{len(instance)} {instance}{build_id}")


def get(session: Session, key: int) -> BuildRow | None:
    rows = session.execute(f"SELECT {COLUMNS} FROM builds WHERE key = ?", [key])
    return BuildRow._make(rows[0]) if rows else None


def store(session: Session, row: BuildRow, after_number: int, items: Sequence[Item]) -> None:
    """Stores what the events after `after_number` have changed. It is safe to repeat."""
    if after_number:
        # This takes the row's lock, which also keeps the build from being deleted meanwhile.
        stored = session.execute("UPDATE builds SET size = size WHERE key = ? RETURNING last_number", [row.key])
    else:
        insert(session, f"builds ({COLUMNS})", [row._replace(last_number=0)], "ON CONFLICT DO NOTHING")
        stored = session.execute("SELECT last_number FROM builds WHERE key = ?", [row.key])
    if not stored or stored[0][0] not in (after_number, row.last_number):
        raise Unavailable("this build's record has changed meanwhile: send its events again")
    insert(session, f"builds ({COLUMNS})", [row], f"ON CONFLICT (key) DO UPDATE SET {_REPLACE_BUILD}")
    insert(
        session,
        "build_items (build, kind, name, record, status, ran_at)",
        [(row.key, int(item.kind), *item[1:]) for item in items],
        f"ON CONFLICT (build, kind, name) DO UPDATE SET {_REPLACE_ITEM}",
    )


def set_heard_until(session: Session, key: int, last_number: int, moment: float) -> None:
    session.execute("UPDATE builds SET heard_until = ? WHERE key = ? AND last_number = ?", [moment, key, last_number])


def get_items(session: Session, key: int, kind: Kind, names: Collection[bytes]) -> dict[bytes, bytes]:
    if not names:
        return {}
    among = ",".join("?" * len(names))
    select = f"SELECT name, record FROM build_items WHERE build = {key:d} AND kind = {kind:d} AND name IN ({among})"
    return dict(session.execute(select, list(names)))


def items_by_status(
    session: Session, key: int, kind: Kind, statuses: Sequence[int], part: bytes, after: tuple[int, bytes], limit: int
) -> tuple[list[tuple[int, bytes, bytes]], bool]:
    """The status, name and record of the next targets or tests whose names contain `part`, and whether more follow."""
    within = f"build = {key:d} AND kind = {kind:d} AND status IS NOT NULL"
    within += f" AND status IN {listed(statuses)}" if statuses else ""
    select = f"SELECT status, name FROM build_items WHERE {within} AND (status, name) > (?, ?) ORDER BY status, name"
    found: list[tuple[int, bytes]] = []
    while len(found) <= limit and (rows := session.execute(f"{select} LIMIT {2000 if part else limit + 1:d}", after)):
        found += [(status, name) for status, name in rows if part in name]
        after = rows[-1]
    page, room = [], ITEM_BYTES_PER_QUERY
    for start in range(0, min(len(found), limit), 20):
        some = found[start : min(start + 20, limit)]
        records = get_items(session, key, kind, [name for _, name in some])
        for status, name in some:
            page.append((status, name, records.get(name, b"")))
            if (room := room - len(page[-1][2])) <= 0:
                return page, len(page) < len(found)
    return page, len(page) < len(found)


def console_name(end: int) -> bytes:
    return end.to_bytes(8)


def read_console(session: Session, key: int, start: int, end: int) -> bytes:
    """The stored text between those offsets."""
    within = f"build = {key:d} AND kind = {Kind.CONSOLE:d}"
    last = f"SELECT name FROM build_items WHERE {within} AND name >= ? ORDER BY name LIMIT 1"
    rows = session.execute(
        f"SELECT name, record FROM build_items WHERE {within} AND name > ? AND name <= ({last}) ORDER BY name",
        [console_name(start), console_name(end)],
    )
    first = int.from_bytes(rows[0][0]) - len(rows[0][1]) if rows else 0
    return b"".join(record for _, record in rows)[max(start - first, 0) : max(end - first, 0)]


def total_size(session: Session) -> int:
    return int(session.execute("SELECT coalesce(sum(size), 0) FROM builds")[0][0])


def oldest(session: Session, started_before: float, now: float) -> list[tuple[int, int]]:
    """The key and size of some of the oldest builds. One whose events are still arriving is left out."""
    select = "SELECT key, size FROM builds WHERE started_at < ? AND heard_until < ? ORDER BY started_at LIMIT 100"
    return session.execute(select, [started_before, now])


def delete_some(session: Session, key: int) -> bool:
    """Deletes a part of a build, because commits wait meanwhile. Returns whether all of it is gone."""
    within = f"build = {key:d}"
    rest = (
        f"SELECT kind, name FROM build_items WHERE {within} ORDER BY kind, name LIMIT 1 OFFSET {ITEMS_DELETED_PER_STEP}"
    )
    session.execute("UPDATE builds SET size = size WHERE key = ?", [key])
    if first_kept := session.execute(rest):
        session.execute(f"DELETE FROM build_items WHERE {within} AND (kind, name) < (?, ?)", first_kept[0])
        return False
    session.execute(f"DELETE FROM build_items WHERE {within}")
    session.execute("DELETE FROM builds WHERE key = ?", [key])
    return True

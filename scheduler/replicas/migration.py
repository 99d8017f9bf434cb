"""Copies an embedded installation to PostgreSQL and S3. The source keeps everything that it had."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ...common.data_dir import locked
from ...common.errors import SetupError
from ...common.text import clip
from ...common.units import SIZE_MAX
from ...storage.server import Copied, copy_blobs, open_storage
from ..database import folding, sqlite, tokens
from ..database.builds import from_jobs
from ..database.builds import rows as build_rows
from ..database.connections import Database, Session, insert
from ..database.opening import open_database
from ..database.usage import counting

ROWS_PER_STEP = 2000
_LARGE_ROWS_PER_STEP = {"large_results": 16, "build_items": 200, "assets": 200}
# These stand in place of a scheduler's address while the database is being filled, and once it has been.
MIGRATING, MIGRATED = "migrating", "migrated"

# Each table is listed with its columns, and with how many of the first columns make up its key.
_TABLES = {
    "large_results": ("hash, result", 1),
    "jobs": ("id, state, submitted_at, ended_at, origin, progress, result, result_hash", 1),
    "job_labels": ("label, job", 2),
    "facts": ("kind, key, value", 2),
    "bot_events": ("id, bot, at, event", 1),
    "action_cache": ("key, used_at, stored_at, source, result, result_hash", 1),
    "assets": ("key, used_at, record", 1),
    "builds": (build_rows.COLUMNS, 1),
    "build_items": ("build, kind, name, status, ran_at, record", 3),
    "job_builds": (from_jobs.COLUMNS, 1),
    "usage_sums": (", ".join([counting.KEY, *counting.FIGURES]), 5),
    "tokens": ("name, hash, grant_json, created_at", 1),
}


class Migrated(NamedTuple):
    jobs: int
    cached_results: int
    tokens: int
    blobs: int
    damaged_blobs: int  # These were not copied.


def _begin(token_names: Collection[str], session: Session) -> None:
    """Keeps servers from scheduling on the target, and clears what an earlier try left there."""
    [(address, is_free)] = session.execute("SELECT address, expires_at < clock_timestamp() FROM leadership FOR UPDATE")
    if address not in (MIGRATING, MIGRATED):
        if not is_free:
            raise SetupError("a server is running on that database: stop it, and migrate before you use it")
        if session.execute("SELECT 1 FROM jobs UNION ALL SELECT 1 FROM journal LIMIT 1"):
            raise SetupError("that database already has jobs of its own: migrate to an empty one")
    session.execute("UPDATE leadership SET fence = fence + 1, address = ?, expires_at = 'infinity'", [MIGRATING])
    session.execute("TRUNCATE jobs, usage_sums, job_labels, facts, bot_events, builds, build_items, job_builds")
    # A token that an earlier try copied may have been revoked since. Tokens that were made in the target stay.
    session.execute("DELETE FROM tokens WHERE grant_json::json -> 'migrated' IS NOT NULL")
    for (name,) in session.execute("SELECT name FROM tokens"):
        if name in token_names:
            raise SetupError(f"the data folder and that database both have a token named '{clip(name)}': revoke one")


def _finish(session: Session) -> None:
    session.execute("UPDATE leadership SET address = ?, expires_at = '-infinity'", [MIGRATED])


def _page(table: str, after: Sequence[Any], session: Session) -> list[Any]:
    columns, key_length = _TABLES[table]
    key = ", ".join(columns.split(", ")[:key_length])
    where = f"WHERE ({key}) > ({', '.join('?' * key_length)})" if after else ""
    limit = _LARGE_ROWS_PER_STEP.get(table, ROWS_PER_STEP)
    return session.execute(f"SELECT {columns} FROM {table} {where} ORDER BY {key} LIMIT {limit}", after)


def _store(table: str, rows: Sequence[Any], session: Session) -> None:
    if table == "tokens":
        rows = [(*row[:2], json.dumps(json.loads(row[2]) | {"migrated": True}), row[3]) for row in rows]
    if table == "bot_events":  # The target numbers them itself.
        insert(session, "bot_events (bot, at, event)", [row[1:] for row in rows])
    else:
        insert(session, f"{table} ({_TABLES[table][0]})", rows, "ON CONFLICT DO NOTHING")


async def _copy_table(table: str, source: Database, target: Database) -> int:
    copied, after = 0, ()
    while rows := await source.read(partial(_page, table, after)):
        await target.write(partial(_store, table, rows))
        copied, after = copied + len(rows), rows[-1][: _TABLES[table][1]]
    return copied


async def _copy_blobs(data_dir: Path, store: str, blobs: str, say: Callable[[str], None]) -> Copied:
    opening = partial(open_storage, max_bytes=SIZE_MAX, fsync=False)
    with TemporaryDirectory(prefix="matchyard-migrate-") as cache:
        async with opening(data_dir / "blobs") as local, opening(Path(cache), remote=blobs, ledger=store) as remote:
            return await copy_blobs(local, remote, lambda done, total: say(f"copying blobs: {done:,} of {total:,}"))


async def migrate(data_dir: Path, store: str, blobs: str, say: Callable[[str], None]) -> Migrated:
    """This is safe to run again: the tables are copied afresh, and blobs that have arrived are not sent twice."""
    if not (data_dir / sqlite.FILE_NAME).is_file():
        raise SetupError(f"{data_dir} is not a server's data folder: name the one to move with --data-dir")
    with locked(data_dir):
        async with open_database(data_dir) as source, open_database(data_dir, store) as target:
            await source.write(folding.recover)
            token_names = {token.identity.name for token in await source.read(tokens.read_all)}
            await target.write(partial(_begin, token_names))
            copied = await _copy_blobs(data_dir, store, blobs, say) if blobs else Copied()
            rows = {}
            for table in _TABLES:
                say(f"copying {table.replace('_', ' ')}")
                rows[table] = await _copy_table(table, source, target)
            await target.write(_finish)
    intact = copied.copied + copied.already_there
    return Migrated(rows["jobs"], rows["action_cache"], rows["tokens"], intact, copied.damaged)

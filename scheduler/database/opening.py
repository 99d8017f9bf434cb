"""Opens the scheduler's database, which is either embedded or in PostgreSQL."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ...common.errors import SetupError
from .connections import Database
from .sqlite import Sqlite


@asynccontextmanager
async def open_database(
    data_dir: Path, url: str = "", *, fsync: bool = False, may_upgrade: bool = True
) -> AsyncIterator[Database]:
    """Opens the database at `url`, or else the one in `data_dir`, and creates or upgrades its tables as needed.

    Without `may_upgrade`, an older format stays as it is, since an older server may be running on it.
    """
    database: Database
    if not url:
        database = await Sqlite.open(data_dir, fsync=fsync, may_upgrade=may_upgrade)
    elif not url.startswith(("postgresql://", "postgres://")):
        raise SetupError("--store takes a URL such as postgresql://USER@HOST/DATABASE")
    elif "@" in re.sub(r"^[^@/]*@", "", url.partition("://")[2]):
        # Part of the password would be taken for a host or a port, and be quoted in errors.
        raise SetupError("in --store, write a password's / as %2F, and every @ but the one before the host as %40")
    else:
        try:
            from .postgres import Postgres
        except ImportError:
            raise SetupError("--store needs the `postgres` extra: install Matchyard with [postgres]") from None
        database = await Postgres.open(url, may_upgrade=may_upgrade)
    try:
        yield database
    finally:
        await database.close()

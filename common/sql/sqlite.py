"""Checks that this Python's SQLite can run the server's statements.

The lowest version is the one in RHEL 9 and Debian 11. It lacks `RETURNING`, so no statement may use that.
"""

import contextlib
import sqlite3

from ..errors import SetupError

LOWEST_VERSION = (3, 34)


def check_sqlite() -> None:
    """Call this before opening a database, so that an unsuitable library changes nothing."""
    cure = "use a Python that has a newer one, such as conda-forge's"
    if sqlite3.sqlite_version_info < LOWEST_VERSION:
        lowest = ".".join(map(str, LOWEST_VERSION))
        raise SetupError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and a server needs {lowest} or later: {cure}"
        )
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        try:
            db.execute("SELECT * FROM json_each('[]')")
        except sqlite3.OperationalError:
            raise SetupError(f"this Python's SQLite was built without the JSON functions: {cure}") from None

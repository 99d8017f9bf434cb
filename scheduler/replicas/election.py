"""Elects the replica that schedules, which is called the leader.

The leader holds one row in PostgreSQL for a few seconds at a time, by PostgreSQL's clock, and keeps renewing it.
Each change of leader raises the fencing number in that row. Every write by a leader checks its own number against the
row, so a former leader cannot write. Each step here is a single statement, so a replica that freezes holds no lock.
"""

from typing import NamedTuple

from ...protos import jobs_pb2
from ..database.postgres import Postgres, writer_name

# No lease is as long as ten minutes. Such an end was written while PostgreSQL's clock was ahead.
_IS_FREE = "(expires_at < clock_timestamp() OR isfinite(expires_at) AND expires_at > clock_timestamp() + '10 minutes')"


class ReplicaContact(NamedTuple):
    """Says how to reach a replica. Only those who can read the database learn its secret."""

    address: str
    certificate: bytes
    secret: str
    blobs: str  # This says where the replica keeps its blobs.


class ElectionState(NamedTuple):
    """Says who holds the leadership, under which fencing number, and whether their hold has run out."""

    fence: int
    is_free: bool
    holder: ReplicaContact


class Election:
    def __init__(self, database: Postgres, contact: ReplicaContact) -> None:
        self._database, self.contact = database, contact

    async def _execute(self, sql: str, *parameters: object) -> list[tuple[int, ...]]:
        return await self._database.read(lambda session: session.execute(sql, parameters))

    async def look(self) -> ElectionState:
        sql = f"SELECT fence, {_IS_FREE}, address, certificate, secret, blobs FROM leadership"
        [(fence, is_free, *contact)] = await self._database.read(lambda session: session.execute(sql))
        return ElectionState(fence, is_free, ReplicaContact(*contact))

    async def claim(self, free: ElectionState, seconds: float) -> bool:
        """Tries to become the leader. If that succeeds, our fencing number is `free.fence + 1`."""
        # A holder that froze in the middle of a write would keep the row locked.
        await self._execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = ? AND datname = current_database() AND usename = current_user",
            writer_name(free.fence),
        )
        sql = (
            "UPDATE leadership SET fence = fence + 1, expires_at = clock_timestamp() + make_interval(secs => ?), "
            "address = ?, certificate = ?, secret = ?, blobs = ? "
            f"WHERE fence = ? AND {_IS_FREE} RETURNING 1"
        )
        return bool(await self._execute(sql, seconds, *self.contact, free.fence))

    async def renew(self, fence: int, seconds: float) -> bool:
        """Extends our leadership. That succeeds however late it comes, unless another replica has taken over."""
        sql = (
            "UPDATE leadership SET expires_at = greatest(expires_at, clock_timestamp() + make_interval(secs => ?)) "
            "WHERE fence = ? RETURNING 1"
        )
        return bool(await self._execute(sql, seconds, fence))

    async def resign(self, fence: int) -> None:
        await self._execute("UPDATE leadership SET expires_at = '-infinity' WHERE fence = ?", fence)

    async def count_unfinished_jobs(self) -> int:
        sql = f"SELECT count(*) FROM jobs WHERE state IN ({jobs_pb2.PENDING:d}, {jobs_pb2.RUNNING:d})"
        return (await self._execute(sql))[0][0]


async def own_host(database: Postgres) -> str:
    """Returns this machine's address as PostgreSQL sees it, which other replicas can most likely reach too."""
    rows = await database.read(lambda session: session.execute("SELECT host(inet_client_addr())"))
    return str(rows[0][0] or "localhost")

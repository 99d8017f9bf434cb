"""Reads jobs for any replica, straight from the tables. Whatever the caller may not see counts as unknown."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from ...common.errors import Unavailable
from ...protos import jobs_pb2, records_pb2
from ...protos import remote_execution_pb2 as re_pb
from ...storage.digests import Digest, Function, digest_function
from ..database import groups, history
from ..database.connections import Database, Session
from ..identity import Requester

CATCH_UP_SECONDS_MAX = 2.0


class StoredJob(NamedTuple):
    id: int
    origin: records_pb2.JobOrigin
    progress: records_pb2.JobProgress
    result: bytes | None

    @property
    def function(self) -> Function:
        return digest_function(self.origin.spec.digest_function)

    @property
    def action(self) -> Digest:
        return Digest.from_proto(self.origin.spec.action_digest, self.function)

    def parsed_result(self) -> re_pb.ActionResult:
        return re_pb.ActionResult.FromString(self.result or b"")


def chosen_instances(requester: Requester, named: Collection[str]) -> list[str]:
    """The instances that a search covers. An empty list means all."""
    for instance in named:
        requester.check_instance(instance)
    return sorted(named or requester.instances or ())


class JobTables:
    def __init__(self, database: Database, fold_journal: Callable[[], Awaitable[object]]) -> None:
        self._database, self._fold_journal = database, fold_journal

    async def catch_up(self) -> None:
        """The tables lag up to a second behind the scheduler. If that is away, they are read as they are."""
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._fold_journal(), CATCH_UP_SECONDS_MAX)

    async def get(self, ids: Sequence[int], requester: Requester, *, with_results: bool = False) -> list[StoredJob]:
        """In the order given."""
        found = await self._database.read(lambda session: history.get_jobs(session, ids, with_results=with_results))
        jobs = {
            row.id: StoredJob(
                row.id,
                records_pb2.JobOrigin.FromString(row.origin),
                records_pb2.JobProgress.FromString(row.progress),
                row.result,
            )
            for row in found
        }
        return [jobs[one] for one in ids if one in jobs and requester.sees(jobs[one].origin.instance_name)]

    async def find(self, chosen: jobs_pb2.JobFilter, limit: int) -> list[int]:
        """The newest first."""
        return await self._database.read(lambda session: history.find_ids(session, chosen, history.ID_MAX, limit))

    async def with_labels(self, wanted: Sequence[int], before: int, instances: Sequence[str], limit: int) -> list[int]:
        """The newest first."""
        return await self._database.read(
            lambda session: history.latest_labelled(session, wanted, before, instances, limit)
        )

    async def first_of_group(self, name: str, instances: Sequence[str], limit: int) -> list[tuple[int, int]]:
        """The id and the state of each."""
        return await self._database.read(lambda session: history.first_of_group(session, name, instances, limit))

    async def groups(self, names: Sequence[tuple[str, Sequence[str]]]) -> list[jobs_pb2.Group | None]:
        """Sums up each group within its instances."""

        def sum_up(session: Session) -> list[jobs_pb2.Group | None]:
            return [next(iter(groups.sum_up(session, [name], within or None).groups), None) for name, within in names]

        return await self._database.read(sum_up)

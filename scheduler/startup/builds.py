"""Puts together the services that record builds and explain them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...common.tasks import background
from ...protos import jobs_pb2
from ...storage.server import Storage
from ..builds.causes.explaining import Explainer
from ..builds.idle_turns import IdleTurns
from ..builds.job_tables import JobTables
from ..builds.listings import Listings
from ..builds.reading import BuildReader
from ..builds.recording.streams import Streams
from ..builds.retention import keep_pruning
from ..database.connections import Database
from ..replicas.leadership import Scheduling
from ..services.matchyard.builds import BuildsService
from ..services.matchyard.causes import CausesService
from ..services.reapi.build_events import BuildEventsService
from ..transport.call import Call, Service
from .settings import Settings


@asynccontextmanager
async def open_build_services(
    settings: Settings, database: Database, storage: Storage, scheduling: Scheduling
) -> AsyncIterator[list[Service]]:
    async def fold_journal() -> None:
        """The scheduler folds its journal before it answers any query, even an empty one."""
        await scheduling.services["Jobs"].GetGroups(jobs_pb2.GetGroupsRequest(), Call())

    jobs, turns = JobTables(database, fold_journal), IdleTurns()
    async with background(keep_pruning(database, settings.job_retention, settings.max_builds)):
        yield [
            BuildEventsService(Streams(database, turns)),
            BuildsService(Listings(database, jobs), BuildReader(database, jobs, storage)),
            CausesService(Explainer(jobs, storage, turns)),
        ]

"""The time for which one process is the one that schedules. A lone server leads from its start to its end."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, Protocol

from ..database.connections import Database
from ..engine import Engine, Resources
from ..services.matchyard.cache import CacheService
from ..services.matchyard.fleet import FleetService
from ..services.matchyard.jobs import JobsService
from ..services.matchyard.logs import LogsService
from ..services.matchyard.usage import UsageService
from ..services.reapi.bots import BotsService
from ..services.reapi.execution import ExecutionService
from ..services.reapi.operations import OperationsService

# The services that need the engine. The busiest come first, because gRPC tries each in turn.
SERVICES: tuple[Any, ...] = (
    BotsService,
    ExecutionService,
    OperationsService,
    JobsService,
    FleetService,
    LogsService,
    UsageService,
    CacheService,
)
DRAIN_SECONDS = 5.0


class Scheduling(Protocol):
    """The services that need the scheduler, wherever it is."""

    services: dict[str, Any]  # By short name, such as "Jobs".
    task: "asyncio.Future[Any]"  # Ends only if they can no longer be served.

    def trouble(self) -> str:
        """Why they cannot be served just now, or nothing."""


class Leadership:
    def __init__(self, engine: Engine, chores: Iterable[Coroutine[Any, Any, None]]) -> None:
        self.engine = engine
        self.services = {kind.DESCRIPTOR.name: kind(engine) for kind in SERVICES}
        self._tasks = [asyncio.create_task(work) for work in (engine.run(), *chores)]
        self.task: asyncio.Future[Any] = asyncio.gather(*self._tasks)

    def trouble(self) -> str:
        return self.engine.trouble()

    async def end(self) -> None:
        if not self.task.done():
            await asyncio.wait([asyncio.create_task(self.engine.drain())], timeout=DRAIN_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self.task, *self._tasks, return_exceptions=True)
        self.engine.retire()


@asynccontextmanager
async def open_leadership(
    resources: Resources, database: Database, *, is_alone: bool = False
) -> AsyncIterator[Leadership]:
    engine = Engine(resources, database)
    await engine.restore()
    leadership = Leadership(engine, [resources.cache.results.load_keys()] if is_alone else [])
    try:
        yield leadership
    finally:
        await leadership.end()

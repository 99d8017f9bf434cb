"""A term: the time for which one process schedules. A lone server has just one."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, Protocol

from ..database.connections import Database
from ..engine.engine import Engine
from ..engine.jobs.retention import keep_pruning
from ..engine.state.resources import Resources
from ..services.matchyard.fleet import FleetService
from ..services.matchyard.jobs import JobsService
from ..services.matchyard.logs import LogsService
from ..services.reapi.bots import BotsService
from ..services.reapi.execution import ExecutionService
from ..services.reapi.operations import OperationsService

# The busiest first: gRPC tries each in turn.
SERVICES: tuple[Any, ...] = (BotsService, ExecutionService, OperationsService, JobsService, FleetService, LogsService)
DRAIN_SECONDS = 5.0


class Scheduling(Protocol):
    """The services that need the scheduler, wherever it is."""

    services: dict[str, Any]  # By short name, such as "Jobs".
    task: "asyncio.Future[Any]"  # Ends only if they can no longer be served.

    def trouble(self) -> str:
        """Why they cannot be served just now, or nothing."""


class Term:
    def __init__(self, engine: Engine, chores: Iterable[Coroutine[Any, Any, None]]) -> None:
        self.engine = engine
        self.services = {kind.DESCRIPTOR.name: kind(engine) for kind in SERVICES}
        self._tasks = [asyncio.create_task(work) for work in (engine.run(), keep_pruning(engine), *chores)]
        self.task: asyncio.Future[Any] = asyncio.gather(*self._tasks)

    def trouble(self) -> str:
        return str(self.engine.journal.failure or "")

    async def end(self) -> None:
        if not self.task.done():
            await asyncio.wait([asyncio.create_task(self.engine.journal.drain())], timeout=DRAIN_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self.task, *self._tasks, return_exceptions=True)
        self.engine.retire()


@asynccontextmanager
async def open_term(parts: Resources, database: Database, *, is_alone: bool = False) -> AsyncIterator[Term]:
    engine = Engine(parts, database)
    await engine.restore()
    term = Term(engine, [parts.cache.results.load_keys()] if is_alone else [])
    try:
        yield term
    finally:
        await term.end()

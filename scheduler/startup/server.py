"""Puts a server together from its settings."""

import asyncio
import logging
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...common import health
from ...common.budget import Budget
from ...common.data_dir import locked
from ...storage.server import ActionCache, open_storage
from ..autoscaling.commands import Commands
from ..database.action_results import ActionResults
from ..database.connections import Database
from ..database.opening import open_database
from ..engine import Counters, LiveLogs, Resources
from ..identity import Identity, Role
from ..replicas.leadership import Scheduling, open_leadership
from ..services.health import HealthService
from ..services.matchyard.blobs import BlobsService
from ..services.reapi.action_cache import ActionCacheService
from ..services.reapi.bytestream import ByteStreamService
from ..services.reapi.capabilities import CapabilitiesService
from ..services.reapi.cas import CasService
from ..services.reflection import ReflectionService
from ..transport.addresses import Address
from ..transport.call import Service
from ..transport.interface import Tuning
from ..transport.routes import routes_of
from ..transport.selection import new_transport
from ..web.serving import WebCertificate, open_web
from ..web.site import Site
from ..web.timings import RpcTimings
from .assets import open_asset_services
from .builds import open_build_services
from .checks import check_settings
from .config import Config
from .reloading import Reloader, configured_resources
from .settings import Settings

log = logging.getLogger(__name__)

STOP_GRACE_SECONDS = 1.0
# On grpcio, fewer and larger commits make a saturated server schedule 10 to 15% faster. On h2corn they cost 10%.
COMMIT_GATHER_SECONDS = {"grpcio": 0.006, "h2corn": 0.0}
LOCAL_BOT = Identity("matchyard up", Role.BOT)


@dataclass(frozen=True)
class Running:
    address: Address
    web_url: str
    task: "asyncio.Future[Any]"  # Ends only if the server cannot go on.
    # For the bot of `matchyard up`: an address without TLS, and a token if it needs one.
    bot_address: Address
    bot_token: str
    reload: Callable[[], Awaitable[None]]


@asynccontextmanager
async def open_server(settings: Settings, *, with_local_bot: bool = False) -> AsyncIterator[Running]:
    files, address, http, transport = check_settings(settings)
    config, credentials, tls = files.config, files.tls, files.tls is not None
    web_certificate = WebCertificate(files.web_tls)
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(settings.data_dir))
        # The port is bound first, so that callers wait for a server that is starting, and are not refused.
        server = new_transport(transport, Tuning(STOP_GRACE_SECONDS, settings.receive_window))
        address = server.listen(address, credentials)
        stack.push_async_callback(server.stop)
        bot_address = address._replace(host="localhost") if address.is_wildcard else address
        if with_local_bot and tls:
            # The bot has no certificate, and ours need not name this host. Only our user can enter the folder.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="matchyard-"))
            bot_address = server.listen(Address(f"{folder}/bot", None, "TMPDIR"), None)
        listener, web_url = None, settings.public_url.rstrip("/")
        if http:
            listener = stack.enter_context(http.bind())
            web_url = web_url or _web_url("https" if tls else "http", http._replace(port=listener.getsockname()[1]))
        database = await stack.enter_async_context(
            open_database(settings.data_dir, settings.store, fsync=settings.fsync)
        )
        authenticator, guard = None, None
        if settings.auth:
            from ..access.authenticator import open_authenticator
            from ..access.rpc_check import check_caller

            authenticator = await stack.enter_async_context(open_authenticator(database, config.trust))
            guard = partial(check_caller, authenticator)
        resources = await stack.enter_async_context(_open_resources(settings, config, database, web_url, transport))
        # This runs after scheduling has ended, which has sent its callers away with an error that they retry.
        stack.push_async_callback(server.stop)
        scheduling = await stack.enter_async_context(_open_scheduling(settings, resources, database, address))
        others = await stack.enter_async_context(open_build_services(settings, database, resources.storage, scheduling))
        others += await stack.enter_async_context(open_asset_services(settings, database, resources.storage))
        services, timings = _services(resources, scheduling, others), RpcTimings()
        if http and listener:
            by_name = {service.DESCRIPTOR.name: service for service in services}
            site = Site(
                resources,
                by_name,
                partial(_trouble, scheduling),
                timings,
                address,
                authenticator=authenticator,
                tls=tls,
                http_host=http.host,
                data_dir=None if settings.store else settings.data_dir.absolute(),
            )
            await stack.enter_async_context(open_web(listener, site, web_certificate))
        await server.start(routes_of(services, timings.observe, guard, resources.budget))
        log.info("serving on %s, with data in %s, over %s", address, settings.data_dir, transport)
        bot_token = authenticator.tokens.lend(LOCAL_BOT) if authenticator and with_local_bot else ""
        reloader = Reloader(settings, files, resources, server, web_certificate, authenticator)
        yield Running(address, web_url, scheduling.task, bot_address, bot_token, reloader.reload)
        log.info("stopping")


def _web_url(scheme: str, http: Address) -> str:
    return f"{scheme}://{http._replace(host=socket.gethostname()) if http.is_wildcard else http}"


@asynccontextmanager
async def _open_resources(
    settings: Settings, config: Config, database: Database, web_url: str, transport: str
) -> AsyncIterator[Resources]:
    async with open_storage(
        settings.data_dir / "blobs",
        max_bytes=settings.max_storage,
        fsync=settings.fsync,
        remote=settings.blobs or None,
        ledger=settings.store or None,
    ) as storage:
        yield Resources(
            **configured_resources(settings, config),
            retention_seconds=settings.job_retention,
            commit_gather_seconds=COMMIT_GATHER_SECONDS[transport],
            storage=storage,
            cache=ActionCache(ActionResults(database), storage),
            live_logs=await LiveLogs.open(settings.data_dir / "logs"),
            counters=Counters(),
            command_runner=Commands(),
            budget=Budget(settings.data_dir),
            web_url=web_url,
        )


def _open_scheduling(
    settings: Settings, resources: Resources, database: Database, address: Address
) -> AbstractAsyncContextManager[Scheduling]:
    if not settings.store:
        return open_leadership(resources, database, is_alone=True)
    from ..replicas.replica import open_replica

    folder = f"a folder on {socket.gethostname()}, {str(settings.data_dir.resolve())!a}"
    blobs = settings.blobs.rstrip("/") or folder
    return open_replica(
        resources, database, address, peer_listen=settings.peer_listen, advertise=settings.advertise, blobs=blobs
    )


def _trouble(scheduling: Scheduling) -> str:
    return health.trouble(scheduling.trouble())


def _services(resources: Resources, scheduling: Scheduling, others: list[Service]) -> list[Service]:
    storage = resources.storage
    services: list[Service] = [
        *scheduling.services.values(),
        ByteStreamService(storage, resources.result_writers),
        CasService(storage, resources.result_writers),
        ActionCacheService(resources.cache, storage),
        BlobsService(storage),
        CapabilitiesService(),
        *others,
    ]
    names = [service.DESCRIPTOR.full_name for service in services]
    services.append(HealthService(names, partial(_trouble, scheduling)))
    return [*services, ReflectionService(service.DESCRIPTOR.full_name for service in services)]

"""Puts a server together from its settings."""

import asyncio
import logging
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...common import health
from ...common.budget import Budget
from ...common.data_dir import locked
from ...common.errors import SetupError
from ...common.limits import MIB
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
from ..transport.addresses import Address, parse_listen
from ..transport.call import Service
from ..transport.interface import Tls, Tuning
from ..transport.routes import routes_of
from ..transport.selection import new_transport, resolve_transport
from ..web.serving import open_web
from ..web.site import Site
from ..web.timings import RpcTimings
from .builds import open_build_services
from .config import Config, read_config
from .settings import Settings

log = logging.getLogger(__name__)

STOP_GRACE_SECONDS = 1.0
DEFAULT_CACHE_BYTES_MIN = 8 * MIB
LOCAL_BOT = Identity("matchyard up", Role.BOT)


@dataclass(frozen=True)
class Running:
    address: Address
    web_url: str
    task: "asyncio.Future[Any]"  # Ends only if the server cannot go on.
    # For the bot of `matchyard up`: an address without TLS, and a token if it needs one.
    bot_address: Address
    bot_token: str


@asynccontextmanager
async def open_server(settings: Settings, *, with_local_bot: bool = False) -> AsyncIterator[Running]:
    config = read_config(settings.config) if settings.config else Config()
    address = parse_listen(settings.listen, "--listen")
    http = None if settings.http == "off" else parse_listen(settings.http, "--http")
    if credentials := _credentials(settings):
        address.check_allows_tls()
    transport = resolve_transport(settings.transport, credentials, on_unix_socket=address.port is None)
    tls = (settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
    _check_exposure(settings, [address, *filter(None, [http])])
    if config.trust and not settings.auth:
        raise SetupError(f"{settings.config} says whom to let in, but everyone would be: pass --auth")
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
        resources = await stack.enter_async_context(_open_resources(settings, config, database, web_url))
        # This runs after scheduling has ended, which has sent its callers away with an error that they retry.
        stack.push_async_callback(server.stop)
        scheduling = await stack.enter_async_context(_open_scheduling(settings, resources, database, address))
        of_builds = await stack.enter_async_context(
            open_build_services(settings, database, resources.storage, scheduling)
        )
        services, timings = _services(resources, scheduling, of_builds), RpcTimings()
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
            await stack.enter_async_context(open_web(listener, site))
        await server.start(routes_of(services, timings.observe, guard, resources.budget))
        log.info("serving on %s, with data in %s, over %s", address, settings.data_dir, transport)
        bot_token = authenticator.tokens.lend(LOCAL_BOT) if authenticator and with_local_bot else ""
        yield Running(address, web_url, scheduling.task, bot_address, bot_token)
        log.info("stopping")


def _credentials(settings: Settings) -> Tls | None:
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    # This import loads cryptography, which would slow the start of a server that does not need it.
    from ..access.tls import server_credentials

    return server_credentials(settings.tls_cert, settings.tls_key, settings.tls_client_ca)


def _web_url(scheme: str, http: Address) -> str:
    return f"{scheme}://{http._replace(host=socket.gethostname()) if http.is_wildcard else http}"


def _check_exposure(settings: Settings, addresses: list[Address]) -> None:
    if settings.insecure or (settings.auth and settings.tls_cert):
        return
    for address in addresses:
        if address.is_local:
            continue
        if settings.auth:
            risk, cure = f"tokens sent to {address} could be read on the way", "--tls-cert and --tls-key"
        else:
            risk = f"anyone who can reach {address} could run commands on your bots"
            cure = "--auth" if settings.tls_cert else "--auth, --tls-cert and --tls-key"
        raise SetupError(f"{risk}: listen on 127.0.0.1, or add {cure}, or pass --insecure if you trust the network")


@asynccontextmanager
async def _open_resources(
    settings: Settings, config: Config, database: Database, web_url: str
) -> AsyncIterator[Resources]:
    policy = replace(
        config.policy,
        unmatched_timeout=settings.unmatched_timeout,
        unwatched_timeout=settings.unwatched_timeout,
        bot_timeout=settings.bot_timeout,
        has_limited_readers=settings.auth,
    )
    async with open_storage(
        settings.data_dir / "blobs",
        max_bytes=settings.max_storage,
        fsync=settings.fsync,
        remote=settings.blobs or None,
        ledger=settings.store or None,
    ) as storage:
        yield Resources(
            vocabulary=config.vocabulary,
            presets=config.presets,
            preset_instances=config.preset_instances,
            on_demand=config.on_demand,
            policy=policy,
            retention_seconds=settings.job_retention,
            cache_bytes_max=settings.max_action_cache
            or config.max_action_cache
            or max(settings.max_storage // 10, DEFAULT_CACHE_BYTES_MIN),
            history_bytes_max=settings.max_history or config.max_history,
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


def _services(resources: Resources, scheduling: Scheduling, of_builds: list[Service]) -> list[Service]:
    storage = resources.storage
    services: list[Service] = [
        *scheduling.services.values(),
        ByteStreamService(storage, resources.result_writers),
        CasService(storage, resources.result_writers),
        ActionCacheService(resources.cache, storage),
        BlobsService(storage),
        CapabilitiesService(),
        *of_builds,
    ]
    names = [service.DESCRIPTOR.full_name for service in services]
    services.append(HealthService(names, partial(_trouble, scheduling)))
    return [*services, ReflectionService(service.DESCRIPTOR.full_name for service in services)]

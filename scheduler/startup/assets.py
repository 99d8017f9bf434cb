"""Puts together the services of the Remote Asset API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...common.errors import SetupError
from ...common.tasks import background
from ...storage.server import Storage
from ..assets.downloads import Downloads
from ..assets.names import Names
from ..assets.origins import Origins, parse_rule
from ..assets.urls import parse_url
from ..database.connections import Database
from ..services.reapi.assets import FetchService, PushService
from ..transport.call import Service
from .settings import Settings


@asynccontextmanager
async def open_asset_services(settings: Settings, database: Database, storage: Storage) -> AsyncIterator[list[Service]]:
    names, origins, downloader = Names(database, storage), Origins(list(map(parse_rule, settings.fetch_from))), None
    if settings.fetch_proxy and not parse_url(settings.fetch_proxy):
        raise SetupError("--fetch-proxy takes a URL such as http://proxy:3128")
    if settings.fetch_from:
        # This import loads aiohttp, which would slow the start of a server that does not need it.
        from ..assets.http import Downloader

        downloader = Downloader(storage, origins, settings.fetch_proxy)
    async with background(names.keep_trimming()):
        yield [FetchService(names, Downloads(names, origins, downloader)), PushService(names)]

"""Servers that want credentials, and the credentials."""

import asyncio

from matchyard.scheduler.access.tokens import create_token
from matchyard.scheduler.database.opening import open_database
from matchyard.scheduler.identity import Identity, Role
from tests.harness import wait_until


def start_tls_server(farm, authority, *flags, **options):
    """The harness's own health check speaks no TLS."""
    server = farm.start_server(*authority.server_flags(), *flags, wait=False, **options)
    wait_for_log(server, "serving on")
    return server


def wait_for_log(process, text):
    def is_there():
        assert process.popen.poll() is None, process.log
        return text in process.log

    wait_until(is_there, f"'{text}' in {process.log_path.name}")


def new_token(farm, name, role, instances=None, store=""):
    """The path of a file with a new token. Quicker than the command, which has tests of its own."""

    async def create():
        async with open_database(farm.folder / "server", store) as database:
            return await create_token(database, Identity(name, Role(role), instances and frozenset(instances)))

    path = farm.folder / f"{name}.token"
    path.write_text(asyncio.run(create()))
    return path

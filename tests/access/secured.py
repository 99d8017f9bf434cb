"""Servers that want credentials, and the credentials."""

import asyncio

from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import matchyard.scheduler.startup.server  # noqa: F401  (loads every service's descriptor)
from matchyard.protos.loading import POOL
from matchyard.protos.methods import methods_of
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


def _service_named(name):
    """Google's and gRPC's own services are in the default pool, and ours in a pool of their own."""
    try:
        return descriptor_pool.Default().FindServiceByName(name)
    except KeyError:
        return POOL.FindServiceByName(name)


def served_methods(channel, headers):
    """As the server lists them, so that a new service or RPC is here unasked."""
    question = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
    [reply] = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(question, metadata=headers)
    names = [service.name for service in reply.list_services_response.service]
    return [method for name in names for method in methods_of(_service_named(name))]

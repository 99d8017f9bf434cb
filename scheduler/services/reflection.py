"""Serves gRPC reflection, behind the same access checks as the other services."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from google.longrunning import operations_proto_pb2
from google.protobuf import descriptor_pool
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from ...protos import (
    bots_pb2,
    builds_pb2,
    bytestream_pb2,
    cache_pb2,
    causes_pb2,
    fleet_pb2,
    publish_build_event_pb2,
    remote_asset_pb2,
    reports_pb2,
    usage_pb2,
)
from ...protos.loading import copy_file
from ..transport.call import Call

# Reflection describes these files and all that they import. Google's come first, so that our stand-ins are not served.
_STUBS = (
    *(operations_proto_pb2, error_details_pb2, health_pb2, reflection_pb2),
    *(bots_pb2, bytestream_pb2, fleet_pb2, reports_pb2, usage_pb2),
    *(builds_pb2, cache_pb2, causes_pb2, publish_build_event_pb2, remote_asset_pb2),
)


class ReflectionService:
    DESCRIPTOR = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

    def __init__(self, names: Iterable[str]) -> None:
        self._names = [*names, self.DESCRIPTOR.full_name]
        self._servicer: Any = None

    async def ServerReflectionInfo(self, requests: AsyncIterator[Any], call: Call) -> AsyncIterator[Any]:
        self._servicer = self._servicer or await asyncio.to_thread(_new_servicer, self._names)
        async for response in self._servicer.ServerReflectionInfo(requests, None):
            yield response


def _new_servicer(names: list[str]) -> Any:
    # This import loads grpcio, which a single server on h2corn needs for nothing else.
    from grpc_reflection.v1alpha import reflection

    pool = descriptor_pool.DescriptorPool()
    for stub in _STUBS:
        copy_file(stub.DESCRIPTOR, pool)
    return reflection.aio.ReflectionServicer(names, pool)  # type: ignore[attr-defined,unused-ignore]

"""gRPC's reflection service, passed through the same guards as the others."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from grpc_reflection.v1alpha import reflection, reflection_pb2

from ..transport.call import Call


class ReflectionService:
    DESCRIPTOR = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

    def __init__(self, names: Iterable[str]) -> None:
        self._servicer: Any = reflection.aio.ReflectionServicer([*names, self.DESCRIPTOR.full_name])  # type: ignore[attr-defined,unused-ignore]

    async def ServerReflectionInfo(self, requests: AsyncIterator[Any], call: Call) -> AsyncIterator[Any]:
        async for response in self._servicer.ServerReflectionInfo(requests, call.context):
            yield response

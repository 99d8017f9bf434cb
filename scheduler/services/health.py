"""gRPC's standard health service, which says whether this server can reach the scheduler."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection

from grpc_health.v1 import health_pb2

from ...common.errors import NotFound
from ...common.limits import HEARTBEAT_SECONDS
from ...common.text import clip
from ..transport.call import Call

CHECK_EVERY_SECONDS = 0.5
_Response = health_pb2.HealthCheckResponse


class HealthService:
    DESCRIPTOR = health_pb2.DESCRIPTOR.services_by_name["Health"]

    def __init__(self, names: Collection[str], trouble: Callable[[], str]) -> None:
        self._names, self._trouble = {"", *names}, trouble

    def _response(self, name: str) -> health_pb2.HealthCheckResponse:
        if name not in self._names:
            return _Response(status=_Response.SERVICE_UNKNOWN)
        return _Response(status=_Response.NOT_SERVING if self._trouble() else _Response.SERVING)

    async def Check(self, request: health_pb2.HealthCheckRequest, call: Call) -> health_pb2.HealthCheckResponse:
        if request.service not in self._names:
            raise NotFound(f"there is no service '{clip(request.service)}'")
        return self._response(request.service)

    async def Watch(self, request: health_pb2.HealthCheckRequest, call: Call) -> AsyncIterator[_Response]:
        told, resend_at = None, 0.0
        while True:
            if (response := self._response(request.service)) != told or time.monotonic() >= resend_at:
                resend_at = time.monotonic() + HEARTBEAT_SECONDS
                yield (told := response)
            await asyncio.sleep(CHECK_EVERY_SECONDS)

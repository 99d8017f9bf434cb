"""The Logs service, to which bots send what running commands have printed."""

from ....common.errors import BadRequest
from ....common.limits import LOG_CHUNK_BYTES_MAX
from ....protos import jobs_pb2, reports_pb2
from ...engine import Engine
from ...transport.call import Call


class LogsService:
    DESCRIPTOR = reports_pb2.DESCRIPTOR.services_by_name["Logs"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def AppendLog(self, request: reports_pb2.AppendLogRequest, call: Call) -> reports_pb2.AppendLogResponse:
        if len(request.data) > LOG_CHUNK_BYTES_MAX or request.stream not in (jobs_pb2.STDOUT, jobs_pb2.STDERR):
            raise BadRequest(f"a piece of a log is for stdout or stderr, and has at most {LOG_CHUNK_BYTES_MAX:,} bytes")
        return await self._engine.bots.append_log(request, call)

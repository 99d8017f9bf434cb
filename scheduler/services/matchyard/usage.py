"""The Usage service, which sums up what ended jobs have used."""

from ....protos import usage_pb2
from ...engine import Engine
from ...transport.call import Call


class UsageService:
    DESCRIPTOR = usage_pb2.DESCRIPTOR.services_by_name["Usage"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetUsageReport(self, request: usage_pb2.GetUsageReportRequest, call: Call) -> usage_pb2.UsageReport:
        return await self._engine.usage_reports.get(request, call)

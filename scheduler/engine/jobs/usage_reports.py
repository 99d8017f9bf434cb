"""Answers the question of who and what has used the farm."""

import math

from ....common.errors import BadRequest
from ....common.text import clip
from ....protos import usage_pb2
from ...database.usage.counting import GROUPINGS
from ...identity import Requester
from ..state.state import EngineState
from ..views import FarmView

ROWS_MAX = 20_000


class UsageReports:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def get(self, request: usage_pb2.GetUsageReportRequest, requester: Requester) -> usage_pb2.UsageReport:
        if request.by not in GROUPINGS:
            raise BadRequest(f"usage cannot be summed by '{clip(request.by)}': choose from {', '.join(GROUPINGS)}")
        if not (request.since >= 0 and request.until >= 0):
            raise BadRequest("a period begins and ends at a number of seconds since 1970")
        if request.since > (request.until or math.inf):
            raise BadRequest("the period ends before it begins: 'until' has to be later than 'since'")
        request.limit = min(request.limit or ROWS_MAX, ROWS_MAX)
        report = await FarmView(self._state, requester).usage_report(request)
        requester.charge(report.ByteSize())
        return report

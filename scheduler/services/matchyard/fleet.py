"""The Fleet service, with which operators see and steer the bots and their devices."""

from google.protobuf import empty_pb2

from ....common.errors import BadRequest
from ....common.limits import NAME_CHARS_MAX
from ....protos import fleet_pb2, jobs_pb2
from ....storage.resource_names import check_instance_name
from ...engine import Engine
from ...transport.call import Call

REASON_CHARS_MAX = 1000
BOTS_PER_RESERVATION_MAX = 10_000

_Hold = fleet_pb2.SetHoldRequest


class FleetService:
    DESCRIPTOR = fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Explain(self, request: fleet_pb2.ExplainRequest, call: Call) -> jobs_pb2.Explanation:
        check_instance_name(request.instance_name)
        if not request.all_instances:
            call.check_instance(request.instance_name)
        if request.reservation:
            _check_reservation_name(request.reservation)
        return self._engine.fleet.explain(request, call)

    async def GetPresets(self, request: empty_pb2.Empty, call: Call) -> fleet_pb2.Presets:
        return self._engine.fleet.presets(call)

    async def GetOverview(self, request: fleet_pb2.GetOverviewRequest, call: Call) -> fleet_pb2.Overview:
        return await self._engine.fleet.overview(request, call)

    async def ListBots(self, request: fleet_pb2.ListBotsRequest, call: Call) -> fleet_pb2.BotList:
        if not request.all_instances:
            call.check_instance(request.instance_name)
        return await self._engine.fleet.page(request, call)

    async def GetHistory(self, request: fleet_pb2.GetHistoryRequest, call: Call) -> fleet_pb2.History:
        return await self._engine.fleet.history(request, call)

    async def SetHold(self, request: fleet_pb2.SetHoldRequest, call: Call) -> fleet_pb2.Bot:
        if request.hold not in (_Hold.RESUME, _Hold.DRAIN, _Hold.QUARANTINE):
            raise BadRequest(f"{request.hold} is not a kind of hold")
        if request.hold == _Hold.QUARANTINE and not request.reason.strip():
            raise BadRequest("a quarantine needs a reason")
        if len(request.reason) > REASON_CHARS_MAX:
            raise BadRequest(f"the reason has {len(request.reason):,} characters; the limit is {REASON_CHARS_MAX:,}")
        return await self._engine.administration.set_hold(request, call)

    async def Reserve(self, request: fleet_pb2.ReserveRequest, call: Call) -> fleet_pb2.BotList:
        bots = list(dict.fromkeys(request.bots))
        _check_reservation_name(request.name)
        if request.until and not 0 < len(bots) <= BOTS_PER_RESERVATION_MAX:
            raise BadRequest(f"a reservation takes from 1 to {BOTS_PER_RESERVATION_MAX:,} bots at a time")
        return await self._engine.administration.reserve(request.name, bots, request.until, call)

    async def ReserveDevice(self, request: fleet_pb2.ReserveDeviceRequest, call: Call) -> fleet_pb2.Bot:
        _check_reservation_name(request.name)
        if not request.device:
            raise BadRequest("name the device to reserve")
        return await self._engine.administration.reserve_device(request, call)

    async def Forget(self, request: fleet_pb2.ForgetRequest, call: Call) -> jobs_pb2.JobIds:
        return jobs_pb2.JobIds(ids=await self._engine.administration.forget(request.bot, request.device, call))


def _check_reservation_name(name: str) -> None:
    if not 0 < len(name) <= NAME_CHARS_MAX:
        raise BadRequest(f"a reservation's name has 1 to {NAME_CHARS_MAX} characters")

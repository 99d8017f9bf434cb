"""What operators do to bots and devices: draining, quarantining, resuming and reserving."""

from collections.abc import Iterable, Sequence

from ....common.errors import BadRequest, Denied
from ....common.text import clip, natural_key
from ....common.units import DURATION_MAX_SECONDS
from ....protos import fleet_pb2
from ...core.model import Availability, Hold, Reservation
from ...identity import Requester
from ..state.state import EngineState
from .queries import find_bot
from .views import absent_bot_view, bot_view

_Request = fleet_pb2.SetHoldRequest
_HOLDS = {_Request.DRAIN: Availability.DRAINING, _Request.QUARANTINE: Availability.QUARANTINED}


class FleetAdministration:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def set_hold(self, request: fleet_pb2.SetHoldRequest, requester: Requester) -> fleet_pb2.Bot:
        state = self._state
        hold = None if request.hold == _Request.RESUME else Hold(_HOLDS[request.hold], request.reason)
        self._check_steerable([request.bot], requester)
        state.apply(lambda now: state.core.holds.set(request.bot, request.device, hold, requester.user, now))
        return await state.confirmed(self._view(request.bot))

    async def reserve(self, name: str, bots: Sequence[str], until: float, requester: Requester) -> fleet_pb2.BotList:
        """An `until` of 0 releases the bots, or all of them if none is named. Returns those now reserved."""
        state, holds = self._state, self._state.core.holds

        def change(now: float) -> None:
            if not until < now + DURATION_MAX_SECONDS:
                raise BadRequest("a reservation has to end within 100 years")
            self._check_steerable(bots or holds.reserved(name), requester)
            if until:
                holds.reserve(Reservation(name, until), bots, requester.user, now)
            else:
                holds.release(name, bots, requester.user, now)

        state.apply(change)
        held = map(self._view, sorted(holds.reserved(name), key=natural_key))
        views = [view for view in held if not view.instance_name or requester.sees(view.instance_name)]
        return await state.confirmed(fleet_pb2.BotList(bots=views, total=len(views)))

    def _view(self, bot_id: str) -> fleet_pb2.Bot:
        core = self._state.core
        bot = core.fleet.bots.get(bot_id)
        return bot_view(bot, self._state.clock()) if bot else absent_bot_view(bot_id, core.holds.of(bot_id))

    def _check_steerable(self, bot_ids: Iterable[str], requester: Requester) -> None:
        for bot_id in bot_ids if requester.instances is not None else ():
            if not find_bot(self._state, bot_id, requester).instance:
                raise Denied(
                    f"the bot '{clip(bot_id)}' serves every instance, and {clip(requester.user)} is limited to some"
                )

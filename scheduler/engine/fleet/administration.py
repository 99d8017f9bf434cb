"""What operators do to bots and devices: draining, quarantining, resuming and reserving."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse

from ....common.errors import BadRequest, Denied, NotFound, NotReady
from ....common.text import clip, natural_key
from ....common.units import DURATION_MAX_SECONDS
from ....protos import fleet_pb2
from ...core.model import Availability, Hold, Reservation
from ...identity import Requester
from ..state.state import EngineState
from ..views import FarmView

_Request = fleet_pb2.SetHoldRequest
_HOLDS = {_Request.DRAIN: Availability.DRAINING, _Request.QUARANTINE: Availability.QUARANTINED}


class FleetAdministration:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    async def set_hold(self, request: fleet_pb2.SetHoldRequest, requester: Requester) -> fleet_pb2.Bot:
        state = self._state
        hold = None if request.hold == _Request.RESUME else Hold(_HOLDS[request.hold], request.reason)
        view = FarmView(state, requester)
        _check_steerable([request.bot], view, requester)
        state.apply(lambda now: state.core.inventory.set_hold(request.bot, request.device, hold, requester.user, now))
        return await state.confirmed(view.held_bot(request.bot))

    async def reserve(self, name: str, bots: Sequence[str], until: float, requester: Requester) -> fleet_pb2.BotList:
        """An `until` of 0 releases the bots, or all of them if none is named. Returns those now reserved."""
        state, holds, view = self._state, self._state.core.holds, FarmView(self._state, requester)

        def change(now: float) -> None:
            if not until < now + DURATION_MAX_SECONDS:
                raise BadRequest("a reservation has to end within 100 years")
            _check_steerable(bots, view, requester)
            if until:
                for bot_id in bots:
                    if (current := holds.of(bot_id).reservation) and current.name != name:
                        shown = view.held_bot(bot_id).reservation
                        raise NotReady(f"the bot '{clip(bot_id)}' is already reserved for '{clip(shown)}'")
                holds.reserve(Reservation(name, until), bots, requester.user, now)
            elif reserved := view.reserved(name):
                holds.release(name, bots or reserved, requester.user, now)
            else:
                raise NotFound(f"there is no reservation '{clip(name)}'")

        state.apply(change)
        held = list(map(view.held_bot, sorted(view.reserved(name), key=natural_key)))
        return await state.confirmed(fleet_pb2.BotList(bots=held, total=len(held)))


def _check_steerable(bot_ids: Iterable[str], view: FarmView, requester: Requester) -> None:
    for bot_id in filterfalse(view.owns, bot_ids):
        bot = view.get_bot(bot_id)
        raise Denied(f"the bot '{clip(bot.id)}' serves every instance, and {clip(requester.user)} is limited to some")

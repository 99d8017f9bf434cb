"""What operators do to bots and devices: draining, quarantining, resuming, reserving and forgetting."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import filterfalse

from ....common.errors import BadRequest, Denied, NotFound
from ....common.text import clip, count, natural_key
from ....common.units import DURATION_MAX_SECONDS, format_duration
from ....protos import fleet_pb2
from ...core.holds import check_unreserved
from ...core.model import Availability, DeviceReservation, Hold, Reservation
from ...core.retirement import Retirement
from ...identity import Requester, Role
from ..state.pacing import paced
from ..state.state import EngineState
from ..views import FarmView

JOBS_FAILED_PER_STEP = 20
# A client works out a reservation's end by its own clock, which may be this far ahead.
CLOCK_SKEW_SECONDS = 60.0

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
            _check_end(until, now)
            _check_steerable(bots, view, requester)
            if until:
                for bot_id in bots:
                    check_unreserved(bot_id, view.shown_holds(bot_id, name), name)
                holds.reserve(Reservation(name, until), bots, requester.user, now)
            elif reserved := view.reserved(name):
                holds.release(name, bots or reserved, requester.user, now)
            else:
                raise NotFound(f"there is no reservation '{clip(name)}'")

        state.apply(change)
        held = list(map(view.held_bot, sorted(view.reserved(name), key=natural_key)))
        return await state.confirmed(fleet_pb2.BotList(bots=held, total=len(held)))

    async def reserve_device(self, request: fleet_pb2.ReserveDeviceRequest, requester: Requester) -> fleet_pb2.Bot:
        state, holds, view = self._state, self._state.core.holds, FarmView(self._state, requester)
        name, bot_id, device, until = request.name, request.bot, request.device, request.until

        def change(now: float) -> None:
            _check_end(until, now)
            _check_steerable([bot_id], view, requester)
            if until:
                check_unreserved(bot_id, view.shown_holds(bot_id, name), name, device)
            if requester.identity and requester.identity.role != Role.OPERATOR:
                self._check_client(request, requester.user, now)
            if until:
                holds.reserve_device(DeviceReservation(name, until, requester.user), bot_id, device, now)
            else:
                holds.release_device(name, bot_id, device, requester.user, now)

        state.apply(change)
        return await state.confirmed(view.held_bot(bot_id))

    def _check_client(self, request: fleet_pb2.ReserveDeviceRequest, user: str, now: float) -> None:
        policy, holds = self._state.core.policy, self._state.core.holds
        current = holds.of(request.bot).reserved_devices.get(request.device)
        if current and current.user != user:
            raise Denied(f"someone else has reserved {clip(request.device)}: only they or an operator can change that")
        if not request.until:
            return
        if not policy.client_devices:
            raise Denied("only operators may reserve devices here: the configuration's [reservations] can let clients")
        if request.until > now + policy.client_reservation_seconds + CLOCK_SKEW_SECONDS:
            raise Denied(
                f"a client may reserve a device for at most {format_duration(policy.client_reservation_seconds)}"
            )
        if len({*holds.devices_reserved_by(user), (request.bot, request.device)}) > policy.client_devices:
            raise Denied(f"a client may have at most {count(policy.client_devices, 'device')} reserved: release one")

    async def forget(self, bot_id: str, device: str, requester: Requester) -> list[int]:
        """Returns the ids of the jobs that have failed because they were pinned to what is forgotten."""
        state = self._state
        state.check()
        _check_steerable([bot_id], FarmView(state, requester), requester)
        retirement, failed = Retirement(state.core, bot_id, device, requester.user), list[int]()
        retirement.check()
        # The newest go first, so that a job fails for this cause and not for that of a job which it waits for.
        live = paced(reversed(list(state.core.jobs.live.values())), state.clock)
        jobs = [job async for job in live if requester.sees(job.instance) and retirement.strands(job)]
        async for start in paced(range(0, len(jobs), JOBS_FAILED_PER_STEP), state.clock):
            failed += state.apply(partial(retirement.fail, jobs[start : start + JOBS_FAILED_PER_STEP]))
        _check_steerable([bot_id], FarmView(state, requester), requester)
        state.apply(retirement.finish)
        await state.work_off()
        return await state.confirmed(sorted(failed))


def _check_end(until: float, now: float) -> None:
    if not until < now + DURATION_MAX_SECONDS:
        raise BadRequest("a reservation has to end within 100 years")


def _check_steerable(bot_ids: Iterable[str], view: FarmView, requester: Requester) -> None:
    for bot_id in filterfalse(view.owns, bot_ids):
        bot = view.get_bot(bot_id)
        raise Denied(f"the bot '{clip(bot.id)}' serves every instance, and {clip(requester.user)} is limited to some")

"""Our Fleet service."""

import heapq
import math
from collections.abc import Iterable
from functools import lru_cache

from google.protobuf import empty_pb2

from ....common.errors import BadRequest, Denied, NotFound
from ....common.limits import NAME_CHARS_MAX
from ....common.text import clip, natural_key
from ....common.units import DURATION_MAX_SECONDS
from ....protos import fleet_pb2, jobs_pb2
from ....storage.resources import check_instance_name
from ...core.explain import explain, verdicts
from ...core.matching.interpretation import interpret
from ...core.matching.refusals import has_working_devices
from ...core.model import Availability, Bot, Demand, Hold, Reservation
from ...database import history
from ...engine.engine import Engine
from ...engine.fleet.overview import overview
from ...engine.fleet.pacing import in_turns
from ...engine.fleet.views import absent_bot_view, bot_view, is_visible
from ...engine.jobs.views import explanation_view, job_view
from ...engine.paging import PAGE_BYTES_MAX, page_size
from ...transport.call import Call

REASON_CHARS_MAX = 1000
BOTS_PER_RESERVATION_MAX = 10_000

_Hold = fleet_pb2.SetHoldRequest
_HOLDS = {_Hold.RESUME: None, _Hold.DRAIN: Availability.DRAINING, _Hold.QUARANTINE: Availability.QUARANTINED}
_order = lru_cache(maxsize=32_768)(natural_key)


class FleetService:
    DESCRIPTOR = fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._core = engine.core

    async def Explain(self, request: fleet_pb2.ExplainRequest, call: Call) -> jobs_pb2.Explanation:
        check_instance_name(request.instance_name)
        call.check_instance(request.instance_name)
        if request.reservation:
            _check_reservation_name(request.reservation)
        needs = self._engine.needs(request.needs)
        demand = Demand(needs, request.instance_name, exclusive=request.exclusive, reservation=request.reservation)
        return explanation_view(explain(self._core.placement, demand, self._engine.begin()))

    async def GetPresets(self, request: empty_pb2.Empty, call: Call) -> fleet_pb2.Presets:
        reply = fleet_pb2.Presets()
        for name, needs in self._engine.parts.config.presets.items():
            reply.presets[name].SetInParent()
            for key, value in needs:
                reply.presets[name].properties.add(name=key, value=value)
        return reply

    async def GetOverview(self, request: fleet_pb2.GetOverviewRequest, call: Call) -> fleet_pb2.Overview:
        self._engine.journal.check()
        return await overview(self._engine, request, call)

    async def ListBots(self, request: fleet_pb2.ListBotsRequest, call: Call) -> fleet_pb2.BotList:
        self._engine.journal.check()
        if not request.all_instances:
            call.check_instance(request.instance_name)
        named = {self._bot(bot_id, call) for bot_id in request.ids}
        states = set[int](request.states)
        size, last = page_size(request.page_size), request.page_token[:NAME_CHARS_MAX]
        reply, room, first = fleet_pb2.BotList(), PAGE_BYTES_MAX, list[Bot]()
        fitting, needs = self._fitting(request), self._engine.needs(request.needs)
        async for some in in_turns(filter(named.__contains__, fitting) if named else fitting):
            bots = [bot for bot in some if is_visible(bot, call) and (not states or bot.availability[0] in states)]
            if request.working_devices:
                bots = [bot for bot in bots if has_working_devices(needs, bot)]
            reply.total += len(bots)
            if last:
                bots = [bot for bot in bots if _order(bot.id) > _order(last)]
            first = heapq.nsmallest(size + 1, first + bots, key=lambda bot: _order(bot.id))
        for bot in first:
            if len(reply.bots) == size or room <= 0:
                reply.next_page_token = reply.bots[-1].id
                break
            reply.bots.append(bot_view(bot, self._engine.clock()))
            room -= reply.bots[-1].ByteSize()
        return reply

    async def GetHistory(self, request: fleet_pb2.GetHistoryRequest, call: Call) -> fleet_pb2.History:
        engine, bot_id, limit = self._engine, request.bot, page_size(request.limit)
        if call.instances is not None:
            self._bot(bot_id, call)
        since, until = 0.0, math.inf
        if request.first_job_id or request.last_job_id:
            since, until = await self._span(request, call)
        await engine.journal.folded()
        ran, events = await engine.database.read(
            lambda db: (
                history.ran_on(db, bot_id, since, until, limit),
                history.bot_events(db, bot_id, since, until, limit),
            )
        )
        if not (ran or events):
            self._bot(bot_id, call)
        jobs = [engine.core.jobs.live.get(job.id, job) for job in ran if call.sees(job.demand.instance)]
        reply = fleet_pb2.History(jobs=map(job_view, jobs))
        for event in events:
            reply.events.add(at=event.at, kind=event.kind, detail=event.detail)
        return reply

    async def SetHold(self, request: fleet_pb2.SetHoldRequest, call: Call) -> fleet_pb2.Bot:
        if request.hold not in _HOLDS:
            raise BadRequest(f"{request.hold} is not a kind of hold")
        kind = _HOLDS[request.hold]
        if kind == Availability.QUARANTINED and not request.reason.strip():
            raise BadRequest("a quarantine needs a reason")
        if len(request.reason) > REASON_CHARS_MAX:
            raise BadRequest(f"the reason has {len(request.reason):,} characters; the limit is {REASON_CHARS_MAX:,}")
        self._check_steerable([request.bot], call)
        now = self._engine.begin()
        self._core.holds.set(request.bot, request.device, Hold(kind, request.reason) if kind else None, call.user, now)
        self._engine.settle(now)
        reply = self._view(request.bot)
        await self._engine.journal.committed()
        return reply

    async def Reserve(self, request: fleet_pb2.ReserveRequest, call: Call) -> fleet_pb2.BotList:
        holds, now, bots = self._core.holds, self._engine.begin(), list(dict.fromkeys(request.bots))
        _check_reservation_name(request.name)
        if request.until and not 0 < len(bots) <= BOTS_PER_RESERVATION_MAX:
            raise BadRequest(f"a reservation takes from 1 to {BOTS_PER_RESERVATION_MAX:,} bots at a time")
        if not request.until < now + DURATION_MAX_SECONDS:
            raise BadRequest("a reservation has to end within 100 years")
        self._check_steerable(bots or holds.reserved(request.name), call)
        if request.until:
            holds.reserve(Reservation(request.name, request.until), bots, call.user, now)
        else:
            holds.release(request.name, bots, call.user, now)
        self._engine.settle(now)
        held = sorted(holds.reserved(request.name), key=natural_key)
        views = [view for view in map(self._view, held) if not view.instance_name or call.sees(view.instance_name)]
        await self._engine.journal.committed()
        return fleet_pb2.BotList(bots=views, total=len(views))

    def _bot(self, bot_id: str, call: Call) -> Bot:
        bot = self._core.fleet.bots.get(bot_id)
        if bot is None or not is_visible(bot, call):
            raise NotFound(f"there is no bot '{clip(bot_id)}': see `matchyard fleet list`")
        return bot

    def _view(self, bot_id: str) -> fleet_pb2.Bot:
        bot = self._core.fleet.bots.get(bot_id)
        if bot is None:
            return absent_bot_view(bot_id, self._core.holds.of(bot_id))
        return bot_view(bot, self._engine.clock())

    def _check_steerable(self, bot_ids: Iterable[str], call: Call) -> None:
        for bot_id in bot_ids if call.instances is not None else ():
            if not self._bot(bot_id, call).instance:
                raise Denied(
                    f"the bot '{clip(bot_id)}' serves every instance, and {clip(call.user)} is limited to some"
                )

    def _fitting(self, request: fleet_pb2.ListBotsRequest) -> list[Bot]:
        fleet, now = self._core.fleet, self._engine.clock()
        instances = {bot_class.instance for bot_class in fleet.classes.values()}
        if not (request.needs.properties or request.free):
            served = instances if request.all_instances else {"", request.instance_name}
            return [bot for bot in fleet.bots.values() if bot.instance in served]
        needs, found = self._engine.needs(request.needs), set[Bot]()
        for instance in instances if request.all_instances else [request.instance_name]:
            shape = fleet.shape(interpret(fleet, Demand(needs, instance), now), now)
            if request.free:
                found.update(bot for refusal, bots, _ in verdicts(fleet, shape, 0) if not refusal for bot in bots)
            else:
                found.update(fleet.able_bots(shape))
        return [bot for bot in found if not bot.on_demand]

    async def _span(self, request: fleet_pb2.GetHistoryRequest, call: Call) -> tuple[float, float]:
        ids = [request.first_job_id, request.last_job_id]
        starts, ends = [], []
        for job in await self._engine.get_jobs(ids, call.instances, with_results=False):
            there = [attempt for attempt in job.attempts if attempt.bot_id == request.bot]
            if not there:
                raise BadRequest(f"job {job.id} did not run on the bot '{clip(request.bot)}'")
            starts.append(there[0].started_at)
            ends.append(there[-1].ended_at or math.inf)
        return min(starts), max(ends)


def _check_reservation_name(name: str) -> None:
    if not 0 < len(name) <= NAME_CHARS_MAX:
        raise BadRequest(f"a reservation's name has 1 to {NAME_CHARS_MAX} characters")

"""Answers questions about the fleet. Nothing here changes the core."""

import heapq
import math
from functools import lru_cache

from ....common.errors import BadRequest, NotFound
from ....common.limits import NAME_CHARS_MAX
from ....common.text import clip, natural_key
from ....protos import fleet_pb2, jobs_pb2
from ...core.explain import explain, verdicts
from ...core.matching.fleet_dependent_needs import preview
from ...core.matching.refusals import has_working_devices
from ...core.model import Bot, Demand
from ...database import history
from ...identity import Requester
from ..jobs.views import explanation_view, job_view
from ..paging import PAGE_BYTES_MAX, page_size
from ..state.encoding import decode_record
from ..state.state import EngineState
from .overview import overview
from .pacing import in_turns
from .views import bot_view, is_visible

# Each page of a listing sorts the whole fleet. A key takes 4 µs to make, and 0.1 µs to look up.
_order = lru_cache(maxsize=32_768)(natural_key)


def find_bot(state: EngineState, bot_id: str, requester: Requester) -> Bot:
    bot = state.core.fleet.bots.get(bot_id)
    if bot is None or not is_visible(bot, requester):
        raise NotFound(f"there is no bot '{clip(bot_id)}': see `matchyard fleet list`")
    return bot


class FleetQueries:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    def explain(self, request: fleet_pb2.ExplainRequest) -> jobs_pb2.Explanation:
        state = self._state
        needs = state.needs(request.needs)
        demand = Demand(needs, request.instance_name, exclusive=request.exclusive, reservation=request.reservation)
        state.check()
        return explanation_view(explain(state.core.placement, demand))

    def presets(self) -> fleet_pb2.Presets:
        reply = fleet_pb2.Presets()
        for name, needs in self._state.resources.presets.items():
            reply.presets[name].SetInParent()
            for key, value in needs:
                reply.presets[name].properties.add(name=key, value=value)
        return reply

    async def overview(self, request: fleet_pb2.GetOverviewRequest, requester: Requester) -> fleet_pb2.Overview:
        self._state.check()
        return await overview(self._state, request, requester)

    async def page(self, request: fleet_pb2.ListBotsRequest, requester: Requester) -> fleet_pb2.BotList:
        state = self._state
        state.check()
        named = {find_bot(state, bot_id, requester) for bot_id in request.ids}
        states = set[int](request.states)
        size, last = page_size(request.page_size), request.page_token[:NAME_CHARS_MAX]
        reply, room, first = fleet_pb2.BotList(), PAGE_BYTES_MAX, list[Bot]()
        fitting, needs = self._fitting(request), state.needs(request.needs)
        async for some in in_turns(filter(named.__contains__, fitting) if named else fitting):
            bots = [bot for bot in some if is_visible(bot, requester) and (not states or bot.availability[0] in states)]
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
            reply.bots.append(bot_view(bot, state.clock()))
            room -= reply.bots[-1].ByteSize()
        return reply

    def _fitting(self, request: fleet_pb2.ListBotsRequest) -> list[Bot]:
        fleet = self._state.core.fleet
        instances = {bot_class.instance for bot_class in fleet.classes.values()}
        if not (request.needs.properties or request.free):
            served = instances if request.all_instances else {"", request.instance_name}
            return [bot for bot in fleet.bots.values() if bot.instance in served]
        needs, found = self._state.needs(request.needs), set[Bot]()
        for instance in instances if request.all_instances else [request.instance_name]:
            shape = preview(fleet, Demand(needs, instance))
            if request.free:
                found.update(bot for refusal, bots, _ in verdicts(fleet, shape, 0) if not refusal for bot in bots)
            else:
                found.update(fleet.bots_for(shape))
        return [bot for bot in found if not bot.on_demand]

    async def history(self, request: fleet_pb2.GetHistoryRequest, requester: Requester) -> fleet_pb2.History:
        state, bot_id, limit = self._state, request.bot, page_size(request.limit)
        if requester.instances is not None:
            find_bot(state, bot_id, requester)
        since, until = 0.0, math.inf
        if request.first_job_id or request.last_job_id:
            since, until = await self._span(request, requester)
        ran, events = await state.query(
            lambda session: (
                list(map(decode_record, history.ran_on(session, bot_id, since, until, limit))),
                history.bot_events(session, bot_id, since, until, limit),
            )
        )
        if not (ran or events):
            find_bot(state, bot_id, requester)
        jobs = [state.core.jobs.live.get(job.id, job) for job in ran if requester.sees(job.instance)]
        reply = fleet_pb2.History(jobs=map(job_view, jobs))
        for event in events:
            reply.events.add(at=event.at, kind=event.kind, detail=event.detail)
        return reply

    async def _span(self, request: fleet_pb2.GetHistoryRequest, requester: Requester) -> tuple[float, float]:
        """From the start of one job on the bot to the end of the other."""
        ids = [request.first_job_id, request.last_job_id]
        starts, ends = [], []
        for job in await self._state.get_jobs(ids, requester, with_results=False):
            there = [attempt for attempt in job.attempts if attempt.bot_id == request.bot]
            if not there:
                raise BadRequest(f"job {job.id} did not run on the bot '{clip(request.bot)}'")
            starts.append(there[0].started_at)
            ends.append(there[-1].ended_at or math.inf)
        return min(starts), max(ends)

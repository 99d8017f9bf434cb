"""Answers questions about the fleet. Nothing here changes the core."""

import contextlib
import heapq
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from functools import lru_cache

from ....common.errors import BadRequest, NotFound
from ....common.limits import NAME_CHARS_MAX
from ....common.text import clip, natural_key
from ....protos import fleet_pb2, jobs_pb2
from ...core.explain import verdicts
from ...core.matching.fleet_dependent_needs import preview
from ...core.matching.refusals import has_working_devices
from ...core.model import Availability, Bot, Demand, Holds
from ...identity import Requester
from ..paging import PAGE_BYTES_MAX, page_size
from ..state.state import EngineState
from ..views import FarmView
from .overview import MISSING, overview
from .pacing import in_turns

# Each page of a listing sorts the whole fleet. A key takes 4 µs to make, and 0.1 µs to look up.
_order = lru_cache(maxsize=32_768)(natural_key)


class FleetQueries:
    def __init__(self, state: EngineState) -> None:
        self._state = state

    def explain(self, request: fleet_pb2.ExplainRequest, requester: Requester) -> jobs_pb2.Explanation:
        state = self._state
        needs = state.needs(request.needs)
        demand = Demand(needs, request.instance_name, exclusive=request.exclusive, reservation=request.reservation)
        state.check()
        view = FarmView(state, requester)
        return view.explain_in_any_instance(demand) if request.all_instances else view.explain(demand)

    def presets(self, requester: Requester) -> fleet_pb2.Presets:
        reply = fleet_pb2.Presets()
        for name, needs in FarmView(self._state, requester).presets().items():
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
        view = FarmView(state, requester)
        states = {name for name, state in fleet_pb2.Availability.items() if state in request.states}
        states |= {MISSING} if request.missing_devices else set()
        size, last = page_size(request.page_size), request.page_token[:NAME_CHARS_MAX]
        reply, room, first = fleet_pb2.BotList(), PAGE_BYTES_MAX, list[str]()
        totals = Counter[str]()
        async for some in self._states_by_id(request, view):
            totals.update(one for its in some.values() for one in its)
            reply.totals[""] += len(some)
            ids = [bot_id for bot_id, its in some.items() if not (states and states.isdisjoint(its))]
            reply.total += len(ids)
            if last:
                ids = [bot_id for bot_id in ids if _order(bot_id) > _order(last)]
            first = heapq.nsmallest(size + 1, first + ids, key=_order)
        reply.totals.update(totals)
        for bot_id in first:
            if len(reply.bots) == size or room <= 0:
                reply.next_page_token = reply.bots[-1].id
                break
            with contextlib.suppress(NotFound):  # It may have been forgotten during a pause.
                reply.bots.append(view.held_bot(bot_id))
                room -= reply.bots[-1].ByteSize()
        return reply

    async def _states_by_id(
        self, request: fleet_pb2.ListBotsRequest, view: FarmView
    ) -> AsyncIterator[dict[str, set[str]]]:
        """The bots that pass all of the request but its `states`, some at a time, each with the states it is in."""

        def names(states: Iterable[Availability], holds: Holds) -> set[str]:
            found = {state.name for state in states}
            return found | {MISSING} if holds.missing and view.count_missing(holds) else found

        forgotten = view.forgotten_holds()
        named = {bot_id if bot_id in forgotten else view.get_bot(bot_id).id for bot_id in request.ids}
        fitting, needs = self._fitting(request, view), self._state.needs(request.needs)
        if not (request.needs.properties or request.free or request.working_devices):
            yield {
                bot_id: names([Availability.DEAD, *(view.held_states(holds) if request.by_holds else ())], holds)
                for bot_id, holds in forgotten.items()
                if (not named or bot_id in named)
                and (request.all_instances or holds.instance in ("", request.instance_name))
            }
        async for some in in_turns((bot for bot in fitting if bot.id in named) if named else fitting):
            yield {
                bot.id: names(view.states_by_holds(bot) if request.by_holds else [bot.availability[0]], bot.holds)
                for bot in view.visible(some)
                if not request.working_devices or has_working_devices(needs, bot, request.reservation)
            }

    def _fitting(self, request: fleet_pb2.ListBotsRequest, view: FarmView) -> list[Bot]:
        fleet = self._state.core.fleet
        instances = view.bot_instances()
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
        view, since, until = FarmView(self._state, requester), 0.0, math.inf
        if request.first_job_id or request.last_job_id:
            since, until = await self._span(request, view)
        return await view.history(request.bot, since, until, page_size(request.limit))

    async def _span(self, request: fleet_pb2.GetHistoryRequest, view: FarmView) -> tuple[float, float]:
        """From the start of one job on the bot to the end of the other."""
        ids = [request.first_job_id, request.last_job_id]
        starts, ends = [], []
        for job in await view.get_jobs(ids, with_results=False):
            there = [attempt for attempt in job.attempts if attempt.bot_id == request.bot]
            if not there:
                raise BadRequest(f"job {job.id} did not run on the bot '{clip(request.bot)}'")
            starts.append(there[0].started_at)
            ends.append(there[-1].ended_at or math.inf)
        return min(starts), max(ends)

"""The farm as one caller may see it. Every answer about jobs and bots is looked up and worded through this."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ....common.errors import NotFound
from ....common.limits import MIB
from ....common.text import clip
from ....protos import fleet_pb2, jobs_pb2, usage_pb2
from ...core.explain import explain, explain_in_any_instance
from ...core.model import Bot, Demand, Holds, Job, Reason, Shape, State
from ...core.sight import EVERYTHING, Sight
from ...database import groups, history
from ...database.job_sizes import job_sizes
from ...database.usage import reports
from ...identity import Requester
from ..state.encoding import decode_record, origin_of
from ..state.job_record import AnyJob
from ..state.pacing import paced
from ..state.state import EngineState
from .bots import absent_bot_view, bot_view, device_states, held_states, on_demand_view, states_by_holds
from .jobs import add_details, explanation_view, job_view, standing

_LOADED_BYTES_MAX = 4 * MIB
_JOB = re.compile(r"\bjob ([0-9]+)")
# These endings describe the whole fleet. A job that ended without --auth has no other account of itself.
_UNSTARTED = {Reason.NoMatchingBot: "no bot could run it", Reason.Deadline: "it did not start before its deadline"}


class FarmView:
    """Lasts for one call. Whatever the caller may not see counts as unknown."""

    __slots__ = ("_seen_dependencies", "_sight", "_state", "is_whole", "requester")

    def __init__(self, state: EngineState, requester: Requester) -> None:
        instances = requester.instances
        self._state, self.requester = state, requester
        self.is_whole = instances is None
        self._sight = EVERYTHING if instances is None else Sight(instances)
        self._seen_dependencies: frozenset[int] = frozenset()

    # Finding jobs

    async def find_job_ids(self, chosen: jobs_pb2.JobFilter, before: int, limit: int) -> list[int]:
        """The newest jobs that pass the filter."""
        self._limit_instances(chosen)
        return await self._state.query(lambda session: history.find_ids(session, chosen, before, limit))

    async def usage_report(self, request: usage_pb2.GetUsageReportRequest) -> usage_pb2.UsageReport:
        self._limit_instances(request)
        now = self._state.clock()
        return await self._state.query(lambda session: reports.report(session, request, now))

    def _limit_instances(self, chosen: jobs_pb2.JobFilter | usage_pb2.GetUsageReportRequest) -> None:
        for instance in chosen.instance_names:
            self.requester.check_instance(instance)
        if not chosen.instance_names:
            chosen.instance_names.extend(self._sight.instances or ())

    async def find_jobs(self, ids: Collection[int], *, with_results: bool = True) -> dict[int, AnyJob]:
        found = await self._state.find_jobs(ids, with_results=with_results)
        if not self.is_whole:
            found = {job.id: job for job in found.values() if self._sight.sees(job.instance)}
            await self._look_up_dependencies(found.values())
        return found

    async def get_jobs(self, ids: Collection[int], *, with_results: bool = True) -> list[AnyJob]:
        """In the order given."""
        found = await self.find_jobs(ids, with_results=with_results)
        for job_id in ids:
            if job_id not in found:
                raise NotFound(f"there is no job {job_id}: see `matchyard job list`")
        return [found[job_id] for job_id in ids]

    async def groups(self, names: Sequence[str]) -> jobs_pb2.GroupList:
        return await self._state.query(lambda session: groups.sum_up(session, names, self._sight.instances))

    async def split_by_size(
        self, ids: Sequence[int], bytes_max: int, *, with_results: bool
    ) -> list[tuple[Sequence[int], int]]:
        """Cuts `ids` into runs that take at most `bytes_max` to load, or have one job. Returns each with its size."""
        live = self._state.core.jobs.live
        sizes: dict[int, int] = {}
        if len(ids) > 1 and (ended := {one for one in ids if one not in live and 0 < one <= self._state.last_job_id}):
            sizes = await self._state.query(lambda session: job_sizes(session, ended, with_results=with_results))
        runs, start, total = [], 0, 0
        for index, job_id in enumerate(ids):
            size = sizes.get(job_id, 0)
            if total and total + size > bytes_max:
                runs.append((ids[start:index], total))
                start, total = index, 0
            total += size
        return [*runs, (ids[start:], total)]

    async def load_page(self, ids: Sequence[int], *, with_results: bool) -> tuple[dict[int, AnyJob], int]:
        """Finds the first of the jobs, as many as one listing may load. Returns them, and how many ids that covers."""
        [(first, size), *_] = await self.split_by_size(ids, _LOADED_BYTES_MAX, with_results=with_results)
        await self.requester.reserve(size)
        return await self.find_jobs(first, with_results=with_results), len(first)

    async def _look_up_dependencies(self, jobs: Iterable[AnyJob]) -> None:
        """A job may wait for one of another instance. A dependency that has not been found here stays hidden."""
        named = {other async for job in paced(jobs, self._state.clock) for other in _earlier_dependencies(job)}
        if ids := named - self._seen_dependencies:
            seen = await self.find_job_ids(jobs_pb2.JobFilter(ids=ids), history.ID_MAX, len(ids))
            self._seen_dependencies = self._seen_dependencies.union(seen)

    # Showing jobs

    def job(self, job: AnyJob, *, with_result: bool = False, with_timings: bool = False) -> jobs_pb2.Job:
        view = job_view(job, with_result=with_result, with_timings=with_timings)
        if not self.is_whole:
            if hidden := self._hidden_dependencies(job):
                for others in (view.spec.after, view.spec.after_any):
                    others[:] = [other for other in others if other not in hidden]
            if view.status.code:
                view.status.message = self.failure(job)
        return view

    def whole_job(self, job: AnyJob) -> jobs_pb2.Job:
        view = self.job(job, with_result=True)
        add_details(view, job, self._state.clock())
        return view

    def failure(self, job: AnyJob) -> str:
        """The message of a job that has ended with an error."""
        assert job.outcome
        if self.is_whole:
            return job.outcome.message
        if job.reason in _UNSTARTED:
            return self._without_hidden_jobs(job, job.outcome.instance_message or _UNSTARTED[job.reason])
        return self._without_hidden_jobs(job, job.outcome.message)

    def explain_job(self, job: AnyJob) -> jobs_pb2.Explanation:
        if isinstance(job, Job) and job.state == State.PENDING:
            view = explanation_view(self._state.core.jobs.waits.explain(job, self._sight))
            if job.shape is None:
                view.summary = self._without_hidden_jobs(job, view.summary)
        elif job.outcome and job.outcome.code:
            view = jobs_pb2.Explanation(summary=self.failure(job))
        else:
            view = jobs_pb2.Explanation(summary=standing(job, self._state.clock()))
        view.notes[:] = job.notes
        view.job_id, view.state, view.reason = job.id, job.state, job.reason  # type: ignore[assignment]
        return view

    def _hidden_dependencies(self, job: AnyJob) -> set[int]:
        return set() if self.is_whole else _earlier_dependencies(job) - self._seen_dependencies

    def _without_hidden_jobs(self, job: AnyJob, text: str) -> str:
        hidden = set(map(str, self._hidden_dependencies(job)))
        return _JOB.sub(lambda match: "another job" if match[1] in hidden else match[0], text) if hidden else text

    # The queue

    def explain(self, demand: Demand) -> jobs_pb2.Explanation:
        self.requester.check_instance(demand.instance)
        return explanation_view(explain(self._state.core.placement, demand, sight=self._sight))

    def explain_in_any_instance(self, demand: Demand) -> jobs_pb2.Explanation:
        fleet = self._state.core.fleet
        return explanation_view(explain_in_any_instance(fleet, demand, self.bot_instances(), self._sight))

    def queued_shapes(self) -> list[Shape]:
        shapes = self._state.core.fleet.shapes.values()
        return [shape for shape in shapes if shape.jobs and self._sight.sees(shape.demand.instance)]

    def count_jobs(self, shapes: Sequence[Shape]) -> fleet_pb2.Overview:
        """`shapes` are from `queued_shapes`. Figures that are kept only for the whole farm are otherwise left at 0."""
        core, resources = self._state.core, self._state.resources
        view = fleet_pb2.Overview(
            queued=sum(len(shape.jobs) for shape in shapes),
            unmatched=sum(len(shape.jobs) for shape in shapes if not shape.witness),
            running=sum(number for instance, number in core.placement.running.items() if self._sight.sees(instance)),
            shapes_total=len(shapes),
        )
        if self.is_whole:
            restarting = sum(map(len, core.jobs.restarts.by_bot.values()))
            view.blocked = len(core.jobs.live) - view.queued - view.running - restarting
            view.cache_hits, view.leases = resources.cache.hits, resources.counters.leases
        return view

    def on_demand(self) -> Iterator[fleet_pb2.Overview.OnDemandEntry]:
        for scale in self._state.core.scaler.scales.values():
            if self._sight.sees_bots_of(scale.entry.instance):
                yield on_demand_view(scale, self._sight)

    def presets(self) -> Mapping[str, Sequence[tuple[str, str]]]:
        resources = self._state.resources
        return {
            name: needs
            for name, needs in resources.presets.items()
            if name not in resources.preset_instances or any(map(self._sight.sees, resources.preset_instances[name]))
        }

    # Bots

    def visible(self, bots: Iterable[Bot]) -> Iterator[Bot]:
        return iter(bots) if self.is_whole else (bot for bot in bots if self._sight.sees_bots_of(bot.instance))

    def bot_instances(self) -> set[str]:
        """The instances that bots serve, with "" for the bots that serve every one."""
        return set(filter(self._sight.sees_bots_of, (one.instance for one in self._state.core.fleet.classes.values())))

    def get_bot(self, bot_id: str) -> Bot:
        bot = self._state.core.fleet.bots.get(bot_id)
        if bot is None or not self._sight.sees_bots_of(bot.instance):
            raise NotFound(f"there is no bot '{clip(bot_id)}': see `matchyard fleet list`")
        return bot

    def owns(self, bot_id: str) -> bool:
        """Whether the bot works for no instance but the caller's. Nobody can tell that of a forgotten bot."""
        bot = self._state.core.fleet.bots.get(bot_id)
        return self.is_whole or (bot is not None and self._sight.owns_bots_of(bot.instance))

    def reserved(self, name: str) -> list[str]:
        return list(filter(self.owns, self._state.core.holds.reserved(name)))

    def shown_holds(self, bot_id: str, named_reservation: str) -> Holds:
        bot = self._state.core.fleet.bots.get(bot_id)
        return self._sight.shown(bot, named_reservation).holds if bot else self._state.core.holds.of(bot_id)

    def bot(self, bot: Bot) -> fleet_pb2.Bot:
        return bot_view(bot, self._state.clock(), self._sight)

    def forgotten_holds(self) -> dict[str, Holds]:
        """By id, the holds of the bots that have been dead for so long that nothing else is known of them."""
        core = self._state.core
        held = core.holds.by_bot if self.is_whole else {}
        return {bot_id: held[bot_id] for bot_id in held.keys() - core.fleet.bots.keys()}

    # Whoever may see a bot may know these states.
    device_states = staticmethod(device_states)
    held_states = staticmethod(held_states)
    states_by_holds = staticmethod(states_by_holds)

    def count_missing(self, holds: Holds) -> int:
        return sum(self._sight.sees_bots_of(device.instance) for device in holds.missing.values())

    def runs_jobs(self, bot: Bot) -> bool:
        """A cancelled job's lease may still hold a slot, but the job no longer counts as running."""
        return any(lease.job.lease is lease and self._sight.sees(lease.job.instance) for lease in bot.leases.values())

    def held_bot(self, bot_id: str) -> fleet_pb2.Bot:
        """Holds outlast the scheduler's memory of their bot."""
        core = self._state.core
        if self.is_whole and bot_id not in core.fleet.bots:
            return absent_bot_view(bot_id, core.holds.of(bot_id))
        return self.bot(self.get_bot(bot_id))

    async def history(self, bot_id: str, since: float, until: float, limit: int) -> fleet_pb2.History:
        """An id may have served other instances before, so each event is judged by the instance of its own time."""
        state, sight = self._state, self._sight
        if not self.is_whole:
            self.get_bot(bot_id)
        ran, events = await state.query(
            lambda session: (
                list(map(decode_record, history.ran_on(session, bot_id, since, until, limit, sight.instances))),
                history.bot_events(session, bot_id, since, until, limit),
            )
        )
        if not (ran or events):
            self.get_bot(bot_id)
        jobs = [state.core.jobs.live.get(job.id, job) for job in ran if sight.sees(job.instance)]
        if not self.is_whole:
            await self._look_up_dependencies(jobs)
        reply = fleet_pb2.History(jobs=map(self.job, jobs))
        for event in events:
            if sight.sees_bots_of(event.instance_name):
                detail = event.detail if sight.owns_bots_of(event.instance_name) else ""
                reply.events.add(at=event.at, kind=event.kind, detail=detail)
        return reply


def _earlier_dependencies(job: AnyJob) -> set[int]:
    """Those of the job's own request are in its own instance."""
    origin = origin_of(job)
    return {other for other in (*origin.spec.after, *origin.spec.after_any) if other < origin.batch_id}

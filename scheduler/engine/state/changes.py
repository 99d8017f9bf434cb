"""What has changed since the last commit began, and the journal entries that store it."""

from dataclasses import dataclass, field

from ....protos import cache_pb2, records_pb2
from ....storage.server import cache_key
from ...core.effects import (
    BatchChanged,
    BotChanged,
    BotEvent,
    Effect,
    EstimateChanged,
    HoldsChanged,
    JobAccepted,
    JobChanged,
    JobEnded,
    LeaseGranted,
    RequestReplaced,
    ResultAdded,
    StartedBotChanged,
)
from ...core.model import Batch, Bot, Estimate, EstimateKey, Holds
from ...core.scaling.entries import StartedBot
from ...database.folding import ENTRY_BYTES
from ...database.job_index import output_labels
from ...database.journal import Commit
from .encoding import encode_bot, encode_estimate, encode_holds, encode_started_bot, estimate_name, progress_of
from .job_record import AnyJob

# Changes to more jobs than this are encoded before their commit begins, which would otherwise hold up the event loop.
JOBS_ENCODED_AT_ONCE = 256

_Entry = records_pb2.JournalEntry
_Fact = _Entry.Fact


@dataclass(slots=True)
class Changes:
    """Something that changes several times is stored once, as it is when the commit begins. None deletes."""

    jobs: dict[int, AnyJob] = field(default_factory=dict)
    whole_jobs: set[int] = field(default_factory=set)  # Those whose request is stored along with their progress.
    cached_jobs: set[int] = field(default_factory=set)  # Those whose result also goes into the action cache.
    bots: dict[str, Bot | None] = field(default_factory=dict)
    holds: dict[str, Holds | None] = field(default_factory=dict)
    batches: dict[int, Batch | None] = field(default_factory=dict)
    estimates: dict[EstimateKey, Estimate | None] = field(default_factory=dict)
    started_bots: dict[str, StartedBot | None] = field(default_factory=dict)
    events: list[BotEvent] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(
            self.jobs or self.bots or self.holds or self.batches or self.estimates or self.started_bots or self.events
        )

    def add(self, effect: Effect) -> None:
        match effect:
            case LeaseGranted() | JobChanged():
                self.jobs[effect.job.id] = effect.job
            case JobEnded():
                self.jobs[effect.job.id] = effect.job
                if effect.fills_cache:
                    self.cached_jobs.add(effect.job.id)
            case JobAccepted() | ResultAdded() | RequestReplaced():
                self.add_whole(effect.job)
            case BotChanged():
                self.bots[effect.bot_id] = effect.bot
            case HoldsChanged():
                self.holds[effect.bot_id] = effect.holds
            case BatchChanged():
                self.batches[effect.batch_id] = effect.batch
            case EstimateChanged():
                self.estimates[effect.key] = effect.estimate
            case StartedBotChanged():
                self.started_bots[effect.bot_id] = effect.started
            case BotEvent():
                self.events.append(effect)

    def add_whole(self, job: AnyJob) -> None:
        """For a new or replaced request, or for an ended job, which may have been pruned meanwhile."""
        self.jobs[job.id] = job
        self.whole_jobs.add(job.id)

    def encode_into(self, commit: Commit) -> None:
        """Nearly always, this adds just one entry."""
        entry, size = _Entry(), 0
        for job in self.jobs.values():
            if size > ENTRY_BYTES:
                commit.entries.append(entry.SerializeToString())
                entry, size = _Entry(), 0
            size += self._add_job(entry, job, commit)
        for bot_id, bot in self.bots.items():
            if size > ENTRY_BYTES:
                commit.entries.append(entry.SerializeToString())
                entry, size = _Entry(), 0
            size += len(bot.offer.source) if bot else 0
            entry.facts.add(kind=_Fact.BOT, key=bot_id, value=encode_bot(bot) if bot else None)
        for bot_id, holds in self.holds.items():
            entry.facts.add(kind=_Fact.HOLDS, key=bot_id, value=encode_holds(holds) if holds else None)
        for batch_id, batch in self.batches.items():
            failures = b"%d" % batch.failures if batch else None
            entry.facts.add(kind=_Fact.BATCH_FAILURES, key=str(batch_id), value=failures)
        for key, estimate in self.estimates.items():
            value = encode_estimate(key, estimate) if estimate else None
            entry.facts.add(kind=_Fact.ESTIMATE, key=estimate_name(key), value=value)
        for bot_id, started in self.started_bots.items():
            entry.facts.add(kind=_Fact.STARTED_BOT, key=bot_id, value=encode_started_bot(started) if started else None)
        for event in self.events:
            entry.events.add(
                bot=event.bot_id, at=event.at, kind=event.kind, detail=event.detail, instance_name=event.instance
            )
        commit.entries.append(entry.SerializeToString())

    def _add_job(self, entry: _Entry, job: AnyJob, commit: Commit) -> int:
        """Returns about how many bytes that took."""
        outcome, stored = job.outcome, progress_of(job)
        if outcome and outcome.result is not None and outcome.exit_code == 0 and not outcome.cached:
            stored.output_labels.extend(output_labels(outcome.result))
        progress = stored.SerializeToString()
        row, size = entry.jobs.add(id=job.id, progress=progress), len(progress)
        if outcome and outcome.result is not None:
            row.result = result = outcome.result.SerializeToString()
            size += len(result)
            if job.id in self.cached_jobs:
                row.cache_key = key = cache_key(job.instance, job.request.action)
                commit.cached[key] = result
                row.cache_source = cache_pb2.CacheEntrySource(
                    instance_name=job.instance,
                    action=str(job.request.action),
                    writer=job.user,
                    bot=job.attempts[-1].bot_id,
                    job_id=job.id,
                ).SerializeToString()
        if job.id in self.whole_jobs:
            row.origin = job.request.origin
            size += len(job.request.origin)
        return size

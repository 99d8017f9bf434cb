"""Says why a job waits. It counts the same refusals that placement acts on, and puts them into words."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import filterfalse, islice

from ...common.text import clip, count
from .matching.fleet import Fleet
from .matching.fleet_dependent_needs import preview
from .matching.refusals import Refusal, bot_refusal, bot_refusals, class_refusal, service_refusal
from .model import Bot, Demand, Job, Shape
from .no_fit_hints import hints_for, pull_hints
from .placement.large_jobs import try_start
from .placement.placement import Placement
from .sight import EVERYTHING, Sight

ROWS_MAX = 12
EXAMPLES_MAX = 5
# This keeps an explanation quick however long the queue is.
AHEAD_COUNTED_MAX = 10_000

_SINGULARS = {
    "fit and are ": "fits and is ",
    "fit but are ": "fits but is ",
    "fit but have ": "fits but has ",
    "fit ": "fits ",
    "lack ": "lacks ",
    "have their ": "has its ",
    "have ": "has ",
    "are ": "is ",
    "serve ": "serves ",
    "forbid ": "forbids ",
}


class Verdict(IntEnum):
    FITS = 0
    BUSY = 1
    UNFIT = 2


@dataclass(slots=True)
class Row:
    verdict: Verdict
    text: str
    key: str = ""
    count: int = 0
    examples: list[str] = field(default_factory=list)
    instead: set[str] = field(default_factory=set)
    count_with_key: int = 0  # How many of the bots have some other value under the key.


@dataclass(frozen=True, slots=True)
class Explanation:
    summary: str
    rows: tuple[Row, ...] = ()
    hints: tuple[str, ...] = ()
    jobs_ahead: int = 0
    notes: tuple[str, ...] = ()


def verdicts(
    fleet: Fleet, shape: Shape, priority: int, sight: Sight = EVERYTHING, *, only: str | None = None
) -> Iterator[tuple[Refusal | None, Iterable[Bot], int]]:
    """The answer of every bot in sight, with how many bots give it. None means that they can start it now.

    With `only`, just the bots that were started for that instance answer.
    """
    demand, refusal_of = shape.demand, bot_refusals(shape)
    named = fleet.named(shape.pinned or ())
    for refusal, group in fleet.class_verdicts(shape):
        instance = next(iter(group)).instance
        if not sight.sees_bots_of(instance) or only not in (None, instance):
            continue
        if refusal:
            yield refusal, group, len(group)
            continue
        bots: Collection[Bot] = group
        if shape.pinned is not None:
            # The bots that the job does not name all refuse alike, however many they are.
            bots = {bot: None for bot in named if bot in group}
            if other := next(filterfalse(bots.__contains__, group), None):
                yield refusal_of(other), filterfalse(bots.__contains__, group), len(group) - len(bots)
        for bot in bots:
            shown = sight.shown(bot, demand.reservation)
            verdict = refusal_of(bot) or service_refusal(shown) or try_start(demand, priority, shown)
            yield verdict if isinstance(verdict, Refusal) else None, (bot,), 1


def explain(placement: Placement, demand: Demand, job: Job | None = None, *, sight: Sight = EVERYTHING) -> Explanation:
    """Explains a queued `job`, or else one with this demand that would arrive now. This changes nothing."""
    fleet = placement.fleet
    shape = job.shape if job and job.shape else preview(fleet, demand)
    demand, notes = shape.demand, shape.demand.needs.notes
    rows = _rows(verdicts(fleet, shape, job.priority if job else 0, sight))
    if not rows:
        return _without_bots(demand)
    ahead = _jobs_ahead(shape, job)
    summary = _summary(rows, ahead)
    if job and (share := placement.queue.users[job.user]).is_capped:
        summary = f"{clip(job.user)} is at the limit of {count(share.running, 'running job')}; otherwise {summary}"
    if job and (share := placement.queue.shares_of(job)[1]).is_capped:
        limit = count(job.max_running, "running job")
        summary = f"its group '{clip(share.name)}' is at its limit of {limit}; otherwise {summary}"
    progress = _progress(fleet, shape, sight)
    summary = "; ".join(filter(None, [summary, *progress]))
    hints = () if shape.witness or progress else hints_for(fleet, demand.needs, sight)
    return Explanation(_sentences(summary, hints), tuple(rows), hints, ahead, notes)


def explain_in_any_instance(fleet: Fleet, demand: Demand, instances: Iterable[str], sight: Sight) -> Explanation:
    """Has the bots of each of `instances` answer for such a job of their own instance. This changes nothing."""
    shapes = {instance: preview(fleet, demand._replace(instance=instance)) for instance in instances}
    rows = _rows(answer for one, shape in shapes.items() for answer in verdicts(fleet, shape, 0, sight, only=one))
    if not rows:
        return _without_bots(demand)
    hints = () if any(shape.witness for shape in shapes.values()) else hints_for(fleet, demand.needs, sight)
    return Explanation(_sentences(_summary(rows), hints), tuple(rows), hints, notes=demand.needs.notes)


def _progress(fleet: Fleet, shape: Shape, sight: Sight) -> list[str]:
    """For each entry whose bots the server would start for these jobs, what it is doing. That may be empty."""
    demand, pinned, found = shape.demand, shape.pinned or (), []
    for bot in fleet.on_demand.values():
        if not (bot.progress and sight.sees_bots_of(bot.instance)) or class_refusal(
            demand, bot.bot_class, bot.offer.host
        ):
            continue
        named = (one for one in pinned if one.rpartition("-")[0] == bot.id and one.rpartition("-")[2].isdigit())
        if not bot_refusal(demand, Bot(next(named, f"{bot.id}-0"), bot.instance, bot.offer)):
            found.append(bot.progress.text if sight.owns_bots_of(bot.instance) else bot.progress.without_output)
        elif bot.id in pinned:
            found.append(f"no bot will have the id {bot.id}: those of that entry are {bot.id}-1 and so on")
    return found


def _without_bots(demand: Demand) -> Explanation:
    summary = f"no bot is connected{_what_it_needs(demand)}: start one with `matchyard bot`"
    hints = pull_hints(demand.needs.host)
    return Explanation(_sentences(summary, hints), hints=hints, notes=demand.needs.notes)


def _summary(rows: list[Row], ahead: int = 0) -> str:
    total = sum(row.count for row in rows)
    ready = sum(row.count for row in rows if row.verdict == Verdict.FITS)
    refusing = [row for row in reversed(rows) if row.verdict != Verdict.FITS]
    parts = [f"{row.count:,} {row.text}" for row in refusing]
    if ahead and (busy := [place for place, row in enumerate(refusing) if row.verdict == Verdict.BUSY]):
        parts[busy[0]] += f" ({'at least ' if ahead >= AHEAD_COUNTED_MAX else ''}{count(ahead, 'job')} ahead)"
    return f"{ready:,} of {count(total, 'bot')} can start it" + (": " + "; ".join(parts) if parts else "")


def _sentences(summary: str, hints: Iterable[str]) -> str:
    for hint in hints:
        summary += (" " if summary.endswith("?") else ". ") + hint
    return summary


def _rows(answers: Iterable[tuple[Refusal | None, Iterable[Bot], int]]) -> list[Row]:
    """Bots that fit come first, then busy ones, then unfit ones. Within each, the commonest answer comes last."""
    by_text: dict[str, Row] = {}
    for refusal, bots, number in answers:
        text = refusal.text if refusal else "can start it now"
        row = by_text.get(text)
        if row is None:
            verdict = Verdict.FITS if not refusal else Verdict.UNFIT if refusal.lasting else Verdict.BUSY
            row = by_text[text] = Row(verdict, text, refusal.key if refusal else "")
        row.count += number
        if len(row.examples) < EXAMPLES_MAX:
            row.examples += [bot.id for bot in islice(bots, EXAMPLES_MAX - len(row.examples))]
        if refusal and refusal.instead:
            row.instead |= refusal.instead
            row.count_with_key += number
    rows: list[Row] = []
    for verdict in Verdict:
        alike = sorted((row for row in by_text.values() if row.verdict == verdict), key=lambda row: -row.count)
        if rest := alike[ROWS_MAX:]:
            text = "are unfit for other reasons" if verdict == Verdict.UNFIT else "fit but are held for other reasons"
            alike[ROWS_MAX:] = [Row(verdict, text, count=sum(row.count for row in rest))]
        rows += reversed(alike)
    for row in rows:
        row.text = _phrase(row)
    return rows


def _phrase(row: Row) -> str:
    text = row.text
    if row.count == 1:
        plural = next((plural for plural in _SINGULARS if text.startswith(plural)), "")
        text = _SINGULARS.get(plural, "") + text.removeprefix(plural)
    if row.instead:
        values = sorted(row.instead)
        listed = ", ".join(map(clip, values[:EXAMPLES_MAX])) + (", …" if len(values) > EXAMPLES_MAX else "")
        one, several = ("it", "they") if row.count_with_key == row.count else ("1", f"{row.count_with_key:,}")
        who = f"{one} has" if row.count_with_key == 1 else f"{several} have"
        text += f" ({who} {clip(row.key)}={listed})"
    return text


def _what_it_needs(demand: Demand) -> str:
    needs = demand.needs
    clauses = [*needs.host, *needs.identity, *(clause for _, clauses in needs.devices for clause in clauses)]
    listed = ", ".join([*map(str, clauses), *(key for key, _ in needs.resources)])
    return f" to offer {clip(listed, 400)}" if listed else ""


def _jobs_ahead(shape: Shape, job: Job | None) -> int:
    """Counts only jobs of the same shape. Fair share may still let this job pass them."""
    if job is None or job.ticket is None:
        return len(shape.jobs)
    place = (job.priority, job.ticket)
    return sum((other.priority, other.ticket) < place for other in islice(shape.jobs.values(), AHEAD_COUNTED_MAX))

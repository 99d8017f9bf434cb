"""Works in rounds, and only while there is an entry or a started bot. Each round makes a plan, and acts on it."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ....common.text import clip
from ....common.units import format_duration
from ..holds import HoldBook
from ..matching.refusals import bot_refusal, class_refusal
from ..model import Bot, BotStatus, Shape
from ..placement.placement import Placement
from .entries import Failure, OnDemand, Phase, StartedBot, bot_ids
from .lifecycle import Lifecycle, retry_time
from .packing import takes
from .plan import Supply, fitting_shapes, plan
from .progress import progress_of

ROUND_SECONDS = 1.0
# A round looks at every bot and shape, so each of them puts the next round off by this much.
SECONDS_PER_ITEM = 0.0005
COMMANDS_MAX = 32  # Start commands of one entry that run at once, and as many stop commands.


@dataclass(slots=True, eq=False)
class Scale:
    """One entry, as the last round left it."""

    name: str
    entry: OnDemand
    declared: Bot
    ids: dict[str, None]  # Those that the server may start.
    wanted: int = 0
    bots: Counter[Phase] = field(default_factory=Counter)
    unfit: set[Shape] = field(default_factory=set)
    # When the entry wanted how many, within its idle time. The numbers fall, so the first is the highest.
    peaks: deque[tuple[float, int]] = field(default_factory=deque)

    def note_peak(self, wanted: int, now: float) -> int:
        """Returns the most that it has wanted within its idle time."""
        while self.peaks and self.peaks[-1][1] <= wanted:
            self.peaks.pop()
        self.peaks.append((now, wanted))
        while now - self.peaks[0][0] > self.entry.idle_seconds:
            self.peaks.popleft()
        return self.peaks[0][1]


class Scaler:
    def __init__(
        self, entries: Mapping[str, OnDemand], placement: Placement, holds: HoldBook, lifecycle: Lifecycle
    ) -> None:
        self.lifecycle = lifecycle
        self.scales: dict[str, Scale] = {}
        self._placement, self._fleet, self._holds = placement, placement.fleet, holds
        self._last_round_at = self._next_round_at = 0.0
        for name, entry in entries.items():
            self._fleet.add(declared := Bot(name, entry.instance, entry.offer, on_demand=True))
            self.scales[name] = Scale(name, entry, declared, dict.fromkeys(bot_ids(name, entry)))

    def restore(self, stored: Sequence[StartedBot], now: float) -> None:
        """Call this last. The idle time starts afresh, and the wanted bots are known before anyone can ask."""
        for started in stored:
            self.lifecycle.adopt(started, now)
        for name, number in Counter(one.entry for one in stored if one.phase <= Phase.RUNNING).items():
            if name in self.scales:
                self.scales[name].note_peak(number, now)
        self.tick(now)

    def tick(self, now: float) -> None:
        if now < self._next_round_at or not (self.scales or self.lifecycle.started):
            return
        for scale in self.scales.values():
            self._take_over_strangers(scale, now)
        for started in list(self.lifecycle.started.values()):
            self._follow(started, now)
        by_entry, others = self._by_entry(), self._bots_of_outside_scalers()
        supplies = {
            scale: self._supply(scale, by_entry[name], now) if scale.ids else self._outside_supply(scale, others[name])
            for name, scale in self.scales.items()
        }
        plan(self._placement, list(supplies.values()))
        for scale, supply in supplies.items():
            scale.wanted = min(max(supply.wanted, scale.entry.bots_min), scale.entry.bots_max)
            if scale.ids:
                self._resize(scale, supply, by_entry[scale.name], now)
        for bots in by_entry.values():
            self._stop_drained(bots, now)
        self._describe(others, now)
        items = len(self._fleet.bots) + len(self._fleet.shapes) + sum(len(one.ids) for one in self.scales.values())
        self._last_round_at, self._next_round_at = now, now + max(ROUND_SECONDS, SECONDS_PER_ITEM * items)

    # What there is

    def _by_entry(self) -> defaultdict[str, list[StartedBot]]:
        by_entry = defaultdict[str, list[StartedBot]](list)
        for started in self.lifecycle.started.values():
            by_entry[started.entry].append(started)
        return by_entry

    def _bots_of_outside_scalers(self) -> defaultdict[str, list[Bot]]:
        """A bot belongs to the entry that declares the most of its properties, and none that it lacks."""
        found = defaultdict[str, list[Bot]](list)
        outside = [scale.declared for scale in self.scales.values() if not scale.ids]
        outside.sort(key=lambda declared: -len(declared.offer.traits))
        for bot in self._fleet.bots.values() if outside else ():
            declared = next((declared for declared in outside if _is_like(bot, declared)), None)
            if declared and bot.id not in self.lifecycle.started and self.lifecycle.connected(bot.id):
                found[declared.id].append(bot)
        return found

    def _take_over_strangers(self, scale: Scale, now: float) -> None:
        """A bot may come up after it was given up and stopped. It must not run on with nobody to stop it."""
        for bot_id in scale.ids:
            bot = None if bot_id in self.lifecycle.started else self.lifecycle.connected(bot_id)
            if bot and bot.instance in ("", scale.entry.instance):
                self.lifecycle.add(scale.name, bot_id, Phase.RUNNING, now)

    def _follow(self, started: StartedBot, now: float) -> None:
        """Acts on what has happened to one bot, whatever its entry wants."""
        lifecycle, scale = self.lifecycle, self.scales.get(started.entry)
        lifecycle.keep_stop_current(started)
        if started.phase == Phase.STARTING and (bot := lifecycle.check_boot(started, now)):
            lifecycle.arrive(started, self._shortfall(bot, scale) if scale else None, now)
        if started.phase != Phase.RUNNING:
            return
        bot = lifecycle.connected(started.id)
        if lifecycle.is_lost(started, now):
            lifecycle.drain(started, "it has gone", now)
        elif not scale or started.id not in scale.ids:
            lifecycle.drain(started, "the configuration no longer has it", now)
        elif bot and (lifecycle.is_busy(bot.id) or self._is_reserved(bot.id)):
            started.needed_at = now
        elif bot and not bot.in_service and now - started.needed_at >= scale.entry.idle_seconds:
            lifecycle.drain(started, "it is out of service and idle", now)

    def _shortfall(self, bot: Bot, scale: Scale) -> Failure | None:
        """Otherwise a wrong entry would have the server start and stop its maximum for ever, without a word."""
        for shape in fitting_shapes(self._placement, scale.declared, self._model(scale), scale.unfit):
            demand = shape.demand
            if not shape.by_identity and (refusal := class_refusal(demand, bot.bot_class) or bot_refusal(demand, bot)):
                return Failure(
                    f"{clip(bot.id)} came up without all that its entry declares", f"such bots {refusal.text}"
                )
        return None

    def _is_reserved(self, bot_id: str) -> bool:
        holds = self._holds.by_bot.get(bot_id)
        return bool(holds and (holds.reservation or holds.reserved_devices))

    def _is_held(self, bot_id: str) -> bool:
        return bool((holds := self._holds.by_bot.get(bot_id)) and holds.bot)

    def _is_asked_for(self, bot_id: str, scale: Scale) -> bool:
        """Whether this very bot has to run: it is reserved, or a job that names it waits for it."""
        if self._is_reserved(bot_id):
            return True
        if not (shapes := [shape for shape in self._fleet.pinned.get(bot_id, ()) if shape.jobs]):
            return False
        bot = self.lifecycle.connected(bot_id) or scale.declared
        empty = Bot(bot_id, bot.instance, bot.offer)
        return any(
            not (class_refusal(one.demand, bot.bot_class) or bot_refusal(one.demand, empty))
            and takes(empty, one.demand)
            for one in shapes
        )

    def _free_ids(self, scale: Scale) -> list[str]:
        """Those whose last start failed come last, so that one broken machine does not hold up the others."""
        lifecycle = self.lifecycle
        free = (one for one in scale.ids if one not in lifecycle.started and not lifecycle.connected(one))
        return sorted((one for one in free if not self._is_held(one)), key=lambda one: lifecycle.failed_at.get(one, 0))

    def _starts_allowed(self, scale: Scale, bots: Sequence[StartedBot], now: float) -> int:
        """After a failure, one bot at a time is tried."""
        if failure := self.lifecycle.failures.get(scale.name):
            return int(now >= retry_time(failure) and all(one.phase != Phase.STARTING for one in bots))
        return scale.entry.bots_max

    @staticmethod
    def _model(scale: Scale) -> Bot:
        return Bot(f"{scale.name}-0" if scale.ids else scale.name, scale.entry.instance, scale.entry.offer)

    def _supply(self, scale: Scale, bots: Sequence[StartedBot], now: float) -> Supply:
        connected = [(one, bot) for one in bots if (bot := self.lifecycle.connected(one.id))]
        drained = [
            bot
            for one, bot in connected
            if one.phase == Phase.DRAINING and bot.status == BotStatus.OK and not bot.holds.bot and bot.id in scale.ids
        ]
        # One that has just connected, and is not in service yet, still counts as starting.
        starting = sum(one.phase == Phase.STARTING for one in bots)
        new_max = min(len(self._free_ids(scale)), self._starts_allowed(scale, bots, now))
        model = self._model(scale)
        return Supply(scale.declared, model, [bot for _, bot in connected], drained, starting, new_max, scale.unfit)

    def _outside_supply(self, scale: Scale, bots: Sequence[Bot]) -> Supply:
        new_max = max(scale.entry.bots_max - sum(bool(bot.leases) for bot in bots), 0)
        return Supply(scale.declared, self._model(scale), bots, new_max=new_max, unfit=scale.unfit)

    # What to do

    def _resize(self, scale: Scale, supply: Supply, bots: Sequence[StartedBot], now: float) -> None:
        lifecycle = self.lifecycle
        # A short job may start and end between two rounds.
        has_worked = any(bot.last_success_at > self._last_round_at for bot in supply.bots)
        kept = scale.note_peak(max(scale.wanted, has_worked), now)
        serving = [bot for bot in supply.bots if bot.in_service and lifecycle.started[bot.id].phase == Phase.RUNNING]
        coming = supply.starting + sum(one.phase == Phase.RUNNING and not lifecycle.connected(one.id) for one in bots)
        for bot in supply.drained:
            if bot in supply.recalled or len(serving) + coming < scale.wanted or self._is_asked_for(bot.id, scale):
                lifecycle.recall(lifecycle.started[bot.id], now)
                serving.append(bot)
        self._start(scale, max(supply.new, scale.entry.bots_min - len(serving) - coming), bots, now)
        if (surplus := len(serving) - kept) > 0 and not supply.new:
            spare = [bot for bot in reversed(serving) if bot not in supply.recalled]
            spare = [bot for bot in spare if not self._is_asked_for(bot.id, scale)]
            why = f"it has not been needed for {format_duration(scale.entry.idle_seconds)}"
            for bot in sorted(spare, key=lambda bot: len(bot.leases))[:surplus]:
                lifecycle.drain(lifecycle.started[bot.id], why, now)

    def _start(self, scale: Scale, number: int, bots: Sequence[StartedBot], now: float) -> None:
        free = self._free_ids(scale)
        named = [bot_id for bot_id in free if self._is_asked_for(bot_id, scale)]
        awaited = sum(one.is_awaited for one in bots if one.phase == Phase.STARTING)
        allowed = min(self._starts_allowed(scale, bots, now), COMMANDS_MAX - awaited)
        for bot_id in list(dict.fromkeys([*named, *free]))[: min(max(number, len(named)), allowed)]:
            self.lifecycle.start(scale.name, bot_id, now)

    def _stop_drained(self, bots: Sequence[StartedBot], now: float) -> None:
        awaited = sum(one.is_awaited for one in bots if one.phase == Phase.STOPPING)
        for started in bots:
            if started.phase == Phase.DRAINING and not self.lifecycle.is_busy(started.id):
                self.lifecycle.begin_stop(started, now)
            if started.phase == Phase.STOPPING and not started.is_awaited:
                self.lifecycle.go_on_stopping(started, now, may_command=awaited < COMMANDS_MAX)
                awaited += started.is_awaited

    def _describe(self, others: Mapping[str, Sequence[Bot]], now: float) -> None:
        by_entry = self._by_entry()
        for name, scale in self.scales.items():
            bots = by_entry[name]
            scale.bots = Counter(one.phase for one in bots) + Counter({Phase.RUNNING: len(others.get(name, ()))})
            if scale.ids:
                held = [one for one in scale.ids if self._is_held(one) and one not in self.lifecycle.started]
                scale.declared.progress = progress_of(
                    name, scale.entry, bots, held, self.lifecycle.failures.get(name), now
                )


def _is_like(bot: Bot, declared: Bot) -> bool:
    offer, wanted = bot.offer, declared.offer
    return (
        bot.instance == declared.instance
        and all(values <= offer.host.get(key, frozenset()) for key, values in wanted.host.items())
        and wanted.resources.keys() <= offer.resources.keys()
        and len(wanted.devices) <= len(offer.devices)
    )

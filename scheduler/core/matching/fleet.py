"""Groups bots into classes and demands into shapes, and knows which class fits which shape.

A class is a set of bots that agree on every key that a queued job names. A shape is one distinct demand. Fit is decided
once for each pair of them, so its cost follows variety and not the number of jobs or bots.
Nothing here knows who is busy.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import count, filterfalse, islice
from typing import TypeVar

from ....common.errors import Exhausted
from ....common.lru import LruCache
from ....common.needs.clauses import ANY_OF
from ....common.needs.vocabulary import ID
from ..model import Bot, BotClass, Demand, Job, Shape
from ..offers import Offer
from .refusals import Refusal, bot_refusal, bot_refusals, class_refusal

SHAPES_MAX = 100_000
# An unused shape is kept for a while. Otherwise each action of a serial build would reclassify the fleet.
UNUSED_SHAPES_MAX = 1024
UNUSED_SHAPE_SECONDS = 60.0
SPLITS_REMEMBERED_MAX = 8
TWINS_TRIED_MAX = 16

_T = TypeVar("_T")


class Fleet:
    def __init__(self, on_reclassified: Callable[[Bot], None]) -> None:
        self.bots: dict[str, Bot] = {}  # Without those declared on demand.
        self.on_demand: dict[str, Bot] = {}
        self.classes: dict[tuple[object, ...], BotClass] = {}
        self.shapes: dict[Demand, Shape] = {}
        self.newest_shape = -1  # Its number. `shapes` is in order of number.
        self.selective_shapes = 0  # How many ask more of a bot than its class decides.
        self.pinned: dict[str, dict[Shape, None]] = {}  # By bot id, known or not.
        self.unmatched: dict[Shape, None] = {}
        self.newly_unmatched: list[Shape] = []
        self.bots_by_key: dict[str, dict[Bot, None]] = {}
        self.warm_bots: dict[str, dict[Bot, None]] = {}  # By what they keep warm.
        self.trait_counts: Counter[tuple[str, str]] = Counter()
        self.changes = 0  # Since rarities were last worked out for everyone.
        self.foreign: dict[Shape, None] = {}  # Shapes with other servers' keys, whose reading follows the fleet.
        self.has_changed = False  # Since `foreign` was last read again.
        self._unpinned: dict[Shape, None] = {}
        self._named_keys: Counter[str] = Counter()
        self._unused: OrderedDict[Shape, float] = OrderedDict()
        self._splits: LruCache[tuple[str, ...], list[dict[Bot, None]]] = LruCache(SPLITS_REMEMBERED_MAX)
        self._numbers = count()
        self._on_reclassified = on_reclassified

    # Bots

    def add(self, bot: Bot) -> None:
        (self.on_demand if bot.on_demand else self.bots)[bot.id] = bot
        self._enter(bot)

    def change(self, bot: Bot, instance: str, offer: Offer, now: float) -> None:
        self._leave(bot)
        bot.instance, bot.offer = instance, offer
        self._enter(bot)
        self._replace_witness(bot, now)

    def change_warmth(self, bot: Bot, offer: Offer) -> None:
        """Takes an offer that differs in nothing else, which leaves every fit as it is."""
        for key in bot.offer.warm - offer.warm:
            _discard(self.warm_bots, key, bot)
        for key in offer.warm - bot.offer.warm:
            self.warm_bots.setdefault(key, {})[bot] = None
        bot.offer = offer

    def remove(self, bot: Bot, now: float) -> None:
        del self.bots[bot.id]
        self._leave(bot)
        self._replace_witness(bot, now)

    def named(self, ids: Iterable[str]) -> list[Bot]:
        return [
            known[bot_id] for bot_id in dict.fromkeys(ids) for known in (self.bots, self.on_demand) if bot_id in known
        ]

    def rarity(self, bot: Bot, memo: dict[tuple[str, frozenset[str]], float]) -> float:
        """How wasteful plain work would be here. Each key adds 1 over the number of bots with its rarest value."""
        total = 0.0
        for trait in bot.offer.traits:
            if (score := memo.get(trait)) is None:
                score = memo[trait] = 1 / min(self.trait_counts[trait[0], value] for value in trait[1])
            total += score
        return round(total, 9)

    def _enter(self, bot: Bot) -> None:
        for key in bot.offer.host:
            self.bots_by_key.setdefault(key, {})[bot] = None
        for key in bot.offer.warm:
            self.warm_bots.setdefault(key, {})[bot] = None
        self.trait_counts.update((key, value) for key, values in bot.offer.traits for value in values)
        self.changes += 1
        self.has_changed = True
        bot.rarity = self.rarity(bot, {})
        self._join_class(bot)
        if not self.unmatched:
            return
        # What a bot just like it cannot run, it can run only by having another id.
        has_twin = _has_twin(bot)
        for shape in self.shapes_for(bot) & self.unmatched.keys():
            if (shape.demand.needs.identity or not has_twin) and not bot_refusal(shape.demand, bot):
                self._set_witness(shape, bot)

    def _leave(self, bot: Bot) -> None:
        for key in bot.offer.host:
            _discard(self.bots_by_key, key, bot)
        for key in bot.offer.warm:
            _discard(self.warm_bots, key, bot)
        for key, values in bot.offer.traits:
            for value in values:
                _decrement(self.trait_counts, (key, value))
        self.changes += 1
        self.has_changed = True
        self._leave_class(bot)

    # Classes

    def _join_class(self, bot: Bot, fitting: Iterable[Shape] | None = None) -> None:
        """`fitting` has the unpinned shapes that fit the bot, if they are known already."""
        offer = bot.offer
        properties = {key: values for key, values in offer.host.items() if key in self._named_keys}
        key = (bot.instance, offer.functions, offer.forbids_network, offer.runtime, *properties.items())
        bot_class = self.classes.get(key)
        if bot_class is None:
            bot_class = self.classes[key] = BotClass(
                next(self._numbers),
                key,
                bot.instance,
                offer.functions,
                offer.forbids_network,
                offer.runtime,
                properties,
            )
            if fitting is None:
                fitting = [shape for shape in self._unpinned if not class_refusal(shape.demand, bot_class)]
            for shape in fitting:
                _link(shape, bot_class)
        self._splits.clear()
        bot_class.bots[bot] = None
        bot.bot_class = bot_class

    def _leave_class(self, bot: Bot) -> None:
        bot_class = bot.bot_class
        self._splits.clear()
        del bot_class.bots[bot]
        if not bot_class.bots:
            del self.classes[bot_class.key]
            for shape in bot_class.shapes:
                shape.classes.remove(bot_class)

    def _reclassify(self, keys: Iterable[str]) -> None:
        """No linked shape names these keys, so each bot goes on fitting the shapes that it did."""
        for bot in {bot: None for key in keys for bot in self.bots_by_key.get(key, ())}:
            self._leave_class(bot)
            self._join_class(bot, bot.bot_class.shapes)
            self._on_reclassified(bot)

    # Shapes

    def check_room(self, jobs: Sequence[Job]) -> None:
        if len(self.shapes) + len(jobs) <= SHAPES_MAX:
            return
        new = {job.demand for job in jobs if job.demand not in self.shapes}
        if new and len(self.shapes) + len(new) > SHAPES_MAX:
            raise Exhausted(f"the queue already holds its limit of {SHAPES_MAX:,} distinct sets of needs")

    def shape(self, demand: Demand, now: float) -> Shape:
        """The one shape for this demand. Follow with `note_use` once its jobs are in or out."""
        if shape := self.shapes.get(demand):
            return shape
        shape = _new_shape(next(self._numbers), demand)
        pinned = shape.pinned
        keys = _keys_of(shape)
        new_keys = [key for key in keys if key not in self._named_keys]
        self._named_keys.update(keys)
        self._reclassify(new_keys)
        self.shapes[demand] = shape
        self.newest_shape = shape.number
        self.selective_shapes += _is_selective(demand)
        if demand.needs.foreign:
            self.foreign[shape] = None
        if pinned is None:
            self._unpinned[shape] = None
            for bot_class in self.classes.values():
                if not class_refusal(demand, bot_class):
                    _link(shape, bot_class)
        for bot_id in pinned or ():
            self.pinned.setdefault(bot_id, {})[shape] = None
        self._find_witness(shape, now)
        self.note_use(shape, now)
        return shape

    def note_use(self, shape: Shape, now: float) -> None:
        self._unused.pop(shape, None)
        if not shape.jobs:
            self._unused[shape] = now

    def limit_unused_shapes(self, now: float) -> None:
        if len(self._unused) > UNUSED_SHAPES_MAX:
            self.drop_unused_shapes(now)

    def drop_unused_shapes(self, now: float) -> None:
        while self._unused:
            shape, since = next(iter(self._unused.items()))
            if len(self._unused) <= UNUSED_SHAPES_MAX and now - since < UNUSED_SHAPE_SECONDS:
                return
            del self._unused[shape], self.shapes[shape.demand]
            self.selective_shapes -= _is_selective(shape.demand)
            self._unpinned.pop(shape, None)
            self.foreign.pop(shape, None)
            self._set_witness(shape, None)
            for bot_class in shape.classes:
                bot_class.shapes.remove(shape)
            for bot_id in shape.pinned or ():
                _discard(self.pinned, bot_id, shape)
            keys = _keys_of(shape)
            for key in keys:
                _decrement(self._named_keys, key)
            self._reclassify([key for key in keys if key not in self._named_keys])

    def shapes_for(self, bot: Bot) -> set[Shape]:
        """The shapes that the bot's class fits. Do not change the set."""
        pinned = self.pinned.get(bot.id)
        if not pinned:
            return bot.bot_class.shapes
        return bot.bot_class.shapes | {shape for shape in pinned if not class_refusal(shape.demand, bot.bot_class)}

    def able_bots(self, shape: Shape) -> Iterator[Bot]:
        """The known bots that could run the shape, whether or not they are busy."""
        if shape.pinned is None:
            classes = sorted(shape.classes, key=lambda bot_class: bot_class.number)
            bots: Iterable[Bot] = (bot for bot_class in classes for bot in bot_class.bots)
        else:
            bots = (bot for bot in self.named(shape.pinned) if not class_refusal(shape.demand, bot.bot_class))
        return filterfalse(bot_refusals(shape), bots)

    # Questions. These change no class and no shape, so asking about a demand never slows down scheduling.

    def preview(self, demand: Demand) -> Shape:
        """The demand's shape if jobs have it, or else one that the fleet does not keep."""
        if shape := self.shapes.get(demand):
            return shape
        shape = _new_shape(-1, demand)
        shape.witness = next(self.bots_for(shape), None)
        return shape

    def bots_for(self, shape: Shape) -> Iterator[Bot]:
        """Like `able_bots`, but for a previewed shape too."""
        if self.shapes.get(shape.demand) is shape:
            return self.able_bots(shape)
        fitting = (bot for refusal, bots in self.class_verdicts(shape) if not refusal for bot in bots)
        if shape.pinned is not None:
            named = self.named(shape.pinned)
            fitting = (bot for bot in named if not class_refusal(shape.demand, bot.bot_class, bot.offer.host))
        return filterfalse(bot_refusals(shape), fitting)

    def class_verdicts(self, shape: Shape) -> Iterator[tuple[Refusal | None, Collection[Bot]]]:
        """All known bots, in groups that get the same `class_refusal`. A key that no shape names splits a class."""
        demand = shape.demand
        unnamed = tuple(key for key in _keys_of(shape) if key not in self._named_keys and key in self.bots_by_key)
        if not unnamed:
            for bot_class in self.classes.values():
                yield class_refusal(demand, bot_class), bot_class.bots
            return
        for bots in self._split_classes(unnamed):
            member = next(iter(bots))
            yield class_refusal(demand, member.bot_class, member.offer.host), bots

    def _split_classes(self, keys: tuple[str, ...]) -> list[dict[Bot, None]]:
        """Remembered until a bot changes class. With 10,000 bots, a repeated question is 7 to 30 times as fast."""
        if (split := self._splits.get(keys)) is None:
            split = []
            for bot_class in self.classes.values():
                groups: dict[tuple[object, ...], dict[Bot, None]] = {}
                for bot in bot_class.bots:
                    groups.setdefault(tuple(map(bot.offer.host.get, keys)), {})[bot] = None
                split += groups.values()
            self._splits.put(keys, split)
        return split

    # A witness is one bot that could run a shape. When a bot goes, only the shapes that it witnessed need a new one.

    def _set_witness(self, shape: Shape, bot: Bot | None) -> None:
        if shape.witness:
            del shape.witness.witnessed[shape]
        self.unmatched.pop(shape, None)
        shape.witness = bot
        if bot:
            bot.witnessed[shape] = None

    def _find_witness(self, shape: Shape, now: float) -> None:
        self._set_witness(shape, next(self.able_bots(shape), None))
        if shape.witness is None:
            self.unmatched[shape] = None
            shape.unmatched_since = now
            if shape.jobs:
                self.newly_unmatched.append(shape)

    def _replace_witness(self, bot: Bot, now: float) -> None:
        for shape in list(bot.witnessed):
            self._find_witness(shape, now)


def _new_shape(number: int, demand: Demand) -> Shape:
    needs = demand.needs
    pinned = next((clause.operands for clause in needs.identity if clause.sign == ANY_OF), None)
    names_a_device = any(clause.key == ID for _, clauses in needs.devices for clause in clauses)
    return Shape(number, demand, pinned, bool(needs.identity or demand.avoid or names_a_device))


def _is_selective(demand: Demand) -> bool:
    needs = demand.needs
    takes_room = needs.devices or needs.resources or demand.expected_memory or demand.exclusive
    return bool(takes_room or needs.identity or demand.reservation)


def _has_twin(bot: Bot) -> bool:
    """Whether one of the last bots to join its class before it has the same resources and devices."""
    offer, others = bot.offer, islice(reversed(bot.bot_class.bots), 1, TWINS_TRIED_MAX)
    return any(one.offer.equipment == offer.equipment and [*one.offer.devices] == [*offer.devices] for one in others)


def _keys_of(shape: Shape) -> list[str]:
    return list(dict.fromkeys(clause.key for clause in shape.demand.needs.host))


def _link(shape: Shape, bot_class: BotClass) -> None:
    shape.classes.add(bot_class)
    bot_class.shapes.add(shape)


def _discard(index: dict[str, dict[_T, None]], key: str, member: _T) -> None:
    if members := index.get(key):
        members.pop(member, None)
        if not members:
            del index[key]


def _decrement(counts: Counter[_T], key: _T) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]

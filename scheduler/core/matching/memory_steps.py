"""The few sizes to which estimates of memory are rounded, and what one of them means on a given bot.

Jobs are queued by their step and never by their own estimate. So the number of shapes does not follow that of targets.
"""

from bisect import bisect_left

from ....common.limits import MIB
from ....common.needs.comparisons import AMOUNT_SCALE
from ....common.needs.vocabulary import MEMORY
from ..model import Bot, Demand

# An estimate up to this size holds nothing.
IGNORED_BYTES_MAX = 64 * MIB
# These are 96 MiB, 128 MiB, 192 MiB, 256 MiB and so on, up to 1 TiB.
STEPS = tuple(size << doublings for doublings in range(14) for size in (96 * MIB, 128 * MIB))
STEP_BELOW = dict(zip(STEPS, (IGNORED_BYTES_MAX, *STEPS), strict=False))


def step_of(size_bytes: int) -> int:
    return STEPS[min(bisect_left(STEPS, size_bytes), len(STEPS) - 1)] if size_bytes > IGNORED_BYTES_MAX else 0


def memory_bytes_of(bot: Bot) -> int:
    """This is 0 for a bot that does not count its memory in bytes. Estimates ask nothing of such a bot."""
    return bot.offer.resources[MEMORY] // AMOUNT_SCALE if bot.offer.runtime.counts_memory_in_bytes else 0


def amount_held(step: int, bot: Bot) -> int:
    """How much of the bot's `resources:memory` an estimate holds. It is never more than there is."""
    return min(step, memory_bytes_of(bot)) * AMOUNT_SCALE


def fills(step: int, bot: Bot) -> bool:
    """Whether an estimate takes the whole bot. That also keeps out the jobs whose memory nobody knows."""
    return 0 < memory_bytes_of(bot) <= step


def is_too_small(bot: Bot, demand: Demand) -> bool:
    """Whether the job leaves this bot for a larger one. Rounding up alone makes no bot too small."""
    step = demand.expected_memory
    return bool(step) and not demand.takes_small_bot and 0 < memory_bytes_of(bot) <= STEP_BELOW[step]

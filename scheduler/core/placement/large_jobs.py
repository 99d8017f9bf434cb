"""Keeps a large job from starving, by having a bot save room for it.

Small jobs would otherwise take every core or device as it comes free. So a bot goes through these states:

- Not saving. It takes the best job that it can start.
- Saving. A better job lacked only free resources, free devices or an empty bot. The bot now refuses the jobs that would
  use what that job needs, unless they are more urgent. `Bot.saving_for` is the shape of the large job.
- Saving, and a lease has ended since. The bot has now left room unused, so the large job has a claim on it. That claim
  puts it ahead of jobs of its own priority, which fair share might otherwise prefer.

The bot stops saving when the large job starts or leaves the queue, and when the bot changes or goes out of service.
"""

from collections.abc import Callable, Mapping

from ....common.needs.vocabulary import MEMORY
from ..matching.memory_steps import amount_held, fills
from ..matching.refusals import Refusal, admit, bot_refusal, free_devices, suits
from ..model import Bot, Demand, Job, Shape
from .promises import admit_beside_promises
from .queue import Queue

# A bot that saves room may be stuck on a long job, so more bots join it as time passes.
SAVE_ANOTHER_BOT_SECONDS = 60.0

SAVED = Refusal("fit but are being kept for a larger job")


def try_start(demand: Demand, priority: int, bot: Bot) -> Refusal | Mapping[str, str]:
    """Decides for a bot that is in service and whose class fits. Returns a refusal, or the devices to lease."""
    verdict = admit(demand, bot)
    if bot.saving_for and not isinstance(verdict, Refusal) and would_delay(demand, priority, bot, bot.saving_for):
        return SAVED
    if bot.promises and not isinstance(verdict, Refusal):
        return admit_beside_promises(demand, priority, bot)
    return verdict


def would_delay(demand: Demand, priority: int, bot: Bot, large: Shape) -> bool:
    saved = large.demand
    if priority < bot.saving_priority or demand == saved:
        return False
    if saved.exclusive or demand.exclusive:
        return True
    if not dict(saved.needs.resources).keys().isdisjoint(key for key, _ in demand.needs.resources):
        return True
    if (saved.expected_memory or demand.expected_memory) and _would_take_memory(demand, saved, bot):
        return True
    return bool(demand.needs.devices) and any(
        suits(saved.needs, device) and suits(demand.needs, device) for device in free_devices(bot)
    )


def _would_take_memory(demand: Demand, saved: Demand, bot: Bot) -> bool:
    """Nearly every job has an estimate. So one may pass if the large job would fit with its like in all other slots."""
    if fills(saved.expected_memory, bot) or fills(demand.expected_memory, bot):
        return True
    small, large = (
        amount_held(one.expected_memory, bot) or dict(one.needs.resources).get(MEMORY, 0) for one in (demand, saved)
    )
    return bool(small and large) and small * (bot.offer.slots - 1) + large > bot.offer.resources.get(MEMORY, 0)


class RoomSaving:
    """The only code that changes `Bot.saving_for` and the fields beside it."""

    def __init__(self, queue: Queue, reconsider: Callable[[Bot], None]) -> None:
        self._queue = queue
        self._reconsider = reconsider

    def start(self, bot: Bot, shape: Shape, priority: int, now: float) -> bool:
        """Returns false if the bot could never run the job, or if enough bots already save for it."""
        allowed = len(shape.jobs) + (now - shape.moved_at) // SAVE_ANOTHER_BOT_SECONDS
        if len(shape.savers) >= allowed or bot_refusal(shape.demand, bot):
            return False
        self.stop(bot)
        bot.saving_for, bot.saving_priority, bot.saved_leases = shape, priority, 0
        shape.savers[bot] = None
        return True

    def stop(self, bot: Bot) -> None:
        """The bot also looks at the queue again, whether or not it was saving."""
        if bot.saving_for:
            del bot.saving_for.savers[bot]
            bot.saving_for = None
        self._reconsider(bot)

    def recruit(self, shape: Shape, cramped: list[Bot]) -> None:
        """Has the emptiest bot that is large enough look at the queue, before smaller jobs fill it further."""
        if not shape.savers and (able := [bot for bot in cramped if not bot_refusal(shape.demand, bot)]):
            self._reconsider(min(able, key=lambda bot: (len(bot.leases), bot.id)))

    @staticmethod
    def note_lease_ended(bot: Bot) -> None:
        bot.saved_leases += 1

    def note_job_left(self, shape: Shape, priority: int) -> None:
        while len(shape.savers) > len(shape.jobs):
            self.stop(next(reversed(shape.savers)))
        if not self._queue.holds(shape, priority):
            for bot in shape.savers:
                self._reconsider(bot)  # The next job of the shape has another priority.

    def claimant(self, bot: Bot, shape: Shape) -> tuple[Job, Mapping[str, str]] | None:
        """The large job, with its devices, if it has a claim on the bot and there is now room for it.

        A bot on which the job has no claim stops saving. It starts again if the job is still the best one for it.
        """
        verdict = admit(shape.demand, bot)
        if bot.promises and not isinstance(verdict, Refusal):
            verdict = admit_beside_promises(shape.demand, bot.saving_priority, bot)
        is_refused = isinstance(verdict, Refusal)
        could_fit = not isinstance(verdict, Refusal) or verdict.for_room
        # If the first lease to end made room, then none was ever left unused for the job.
        has_claim = could_fit and bot.saved_leases > (0 if is_refused else 1)
        job = next(self._queue.in_order({shape}), None) if has_claim else None
        if job is None:
            self.stop(bot)
            return None
        bot.saving_priority = job.priority
        return None if isinstance(verdict, Refusal) else (job, verdict)

"""Prefers a bot that has something warm for a job, such as its image or a persistent worker.

A bot reports a key for each thing that it keeps, and `wanted_keys` gives those of a job. Warmth only chooses among
bots that could all start the job now. It makes no job wait, and is no part of any shape or class.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from ....common.needs.image_names import parse_image_name
from ....common.needs.vocabulary import IMAGE
from ....common.needs.warm_keys import image_key
from ..matching.fleet import Fleet
from ..model import Bot, Job
from .vacancies import Vacancies

WARM_BOTS_TRIED_MAX = 32


def wanted_keys(job: Job) -> list[str]:
    """What would let the job start sooner, with the greatest help first."""
    names = (parse_image_name(setting.value) for setting in job.demand.needs.settings if setting.key == IMAGE)
    images = [image_key(name) for name in names if name]
    return [job.worker_key, *images] if job.worker_key else images


def warmer_bots(job: Job, chosen: Bot, fleet: Fleet, vacancies: Vacancies) -> Iterator[Bot]:
    """Yields vacant bots that are warmer for the job than `chosen`, best first. They may not fit it."""
    keys = wanted_keys(job)
    # Warmth is not worth a slot that a job with devices may need.
    may_have_devices = bool(chosen.offer.devices)
    for key in keys:
        if key in chosen.offer.warm:
            continue
        warm = fleet.warm_bots.get(key, {})
        fewer, more = (warm, vacancies) if len(warm) < len(vacancies) else (vacancies, warm)
        vacant = (bot for bot in fewer if bot in more and (may_have_devices or not bot.offer.devices))
        warmer = [bot for bot in islice(vacant, WARM_BOTS_TRIED_MAX) if _lacks(bot, keys) < _lacks(chosen, keys)]
        yield from sorted(warmer, key=lambda bot: (_lacks(bot, keys), bot.rarity, len(bot.leases)))


def _lacks(bot: Bot, keys: Sequence[str]) -> list[bool]:
    return [key not in bot.offer.warm for key in keys]

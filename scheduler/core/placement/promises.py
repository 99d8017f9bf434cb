"""Keeps the room that pre-emption makes for the job that it is made for.

A *promise* is a lease that has not been granted yet. It holds its room on the bot as that will be once the leases that
are stopping have gone. Only a more urgent job may take that room. A promise is void once its job has left the queue.
"""

from collections.abc import Iterable, Mapping
from copy import copy

from ....common.needs.vocabulary import MEMORY
from ..matching.memory_steps import amount_held, fills
from ..matching.refusals import PROMISED, Refusal, admit
from ..model import Bot, Demand, Job, Lease, LeaseState


def promise(job: Job, bot: Bot, devices: Mapping[str, str]) -> Lease:
    """For a queued job."""
    assert job.shape
    demand = job.shape.demand
    resources, is_exclusive = demand.needs.resources, demand.exclusive
    if (step := demand.expected_memory) and (held := amount_held(step, bot)):
        resources, is_exclusive = (*resources, (MEMORY, held)), is_exclusive or fills(step, bot)
    return Lease(f"promise to {job.id}", job, bot, devices, resources, is_exclusive)


def staying(bot: Bot, priority: int, but: Job | None = None) -> list[Lease]:
    """The leases and promises that a job of this priority has to fit beside, once what is stopping has gone."""
    promised = [one for job, one in bot.promises.items() if job.shape and job.priority <= priority and job is not but]
    return [lease for lease in bot.leases.values() if lease.state != LeaseState.CANCELLED] + promised


def with_only(bot: Bot, leases: Iterable[Lease]) -> Bot:
    """A copy of the bot that holds just these, to ask `admit` about."""
    view = copy(bot)
    view.leases, view.strays, view.used, view.busy_devices, view.exclusive = {}, (), {}, {}, False
    for lease in leases:
        view.leases[lease.id] = lease
        for key, amount in lease.resources:
            view.used[key] = view.used.get(key, 0) + amount
        for handle in lease.devices.values():
            view.busy_devices[handle] = lease
        view.exclusive = view.exclusive or lease.is_exclusive
    return view


def admit_beside_promises(demand: Demand, priority: int, bot: Bot) -> Refusal | Mapping[str, str]:
    """For a job that `admit` lets start on the bot now."""
    view = with_only(bot, staying(bot, priority))
    view.busy_devices |= bot.busy_devices
    verdict = admit(demand, view)
    return PROMISED if isinstance(verdict, Refusal) else verdict


def admit_promised(job: Job, bot: Bot) -> Refusal | Mapping[str, str]:
    """Whether the room that a queued job was promised is free now. It takes no device promised to another."""
    assert job.shape
    view = copy(bot)
    others = staying(bot, job.priority, but=job)
    view.busy_devices = bot.busy_devices | {handle: one for one in others for handle in one.devices.values()}
    return admit(job.shape.demand, view)

"""Tells a bot that has started again from a twin: another bot that was given the same id, as on a cloned host.

A clone has the same files and machine id, so nothing that a newcomer brings settles it. What does is whether the bot
that holds the id still answers: its open update is ended, and it has a few seconds to send the next.
"""

from enum import Enum, auto

from ...common.units import quantity
from ...protos import dialect
from .model import Bot, Policy
from .offers import Offer

# On top of the holder's pause between updates. Enough for it to connect again after a restart of the server.
ANSWER_SECONDS = 5.0


class Claim(Enum):
    GRANTED = auto()
    UNDECIDED = auto()
    POSTPONED = auto()  # The holder answers, but leaves once its jobs have ended.
    REFUSED = auto()


def judge_claim(holder: Bot, new: Offer, policy: Policy, asked_at: float, timers_since: float, now: float) -> Claim:
    # Only our current bots promise to answer soon.
    if not (holder.session and holder.offer.is_current) or (holder.is_leaving and not holder.leases):
        return Claim.GRANTED
    if holder.heard_at > asked_at:
        return Claim.POSTPONED if holder.is_leaving else Claim.REFUSED
    if holder.listening:
        return Claim.UNDECIDED
    if now == asked_at and _is_successor(holder, new, now):
        return Claim.GRANTED
    pause = min(float(quantity(holder.offer.configs.get(dialect.UPDATE_PERIOD, "")) or 0), policy.bot_timeout / 3)
    return Claim.GRANTED if now >= timers_since + pause + ANSWER_SECONDS else Claim.UNDECIDED


def _is_successor(holder: Bot, new: Offer, now: float) -> bool:
    """One bot at a time can lock a work folder, so a newcomer with the holder's lock need not wait.

    Only copies of a running machine's memory can both have it, and after one clash it no longer counts.
    """
    lock = new.configs.get(dialect.WORK_LOCK)
    return bool(lock) and lock == holder.offer.configs.get(dialect.WORK_LOCK) and not holder.has_clash(now)

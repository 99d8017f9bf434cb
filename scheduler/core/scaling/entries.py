"""What the configuration says about bots on demand, and what is known of each one that the server has started."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..offers import Offer

BOTS_PER_ENTRY_MAX = 10_000
BOOT_DEFAULT_SECONDS = 300.0


@dataclass(frozen=True, slots=True)
class OnDemand:
    """One entry. Without commands, an outside scaler starts its bots."""

    instance: str
    offer: Offer
    start: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    bots_min: int = 0
    bots_max: int = BOTS_PER_ENTRY_MAX
    idle_seconds: float = 600.0
    boot_seconds: float = BOOT_DEFAULT_SECONDS


def bot_ids(name: str, entry: OnDemand) -> list[str]:
    return [f"{name}-{number}" for number in range(1, entry.bots_max + 1)] if entry.start else []


class Phase(IntEnum):
    """The numbers are those of the database."""

    STARTING = 1
    RUNNING = 2
    DRAINING = 3  # It gets no job, and can still go back to RUNNING.
    STOPPING = 4  # This lasts until the stop command has succeeded and the bot has gone.


@dataclass(slots=True, eq=False)
class StartedBot:
    """It is stored before its start command runs, and kept until it has been stopped."""

    id: str
    entry: str
    stop: tuple[str, ...]  # So that it can be stopped after its entry has left the configuration.
    phase: Phase
    since: float  # When its phase began.

    # The rest is derived, and never stored.
    needed_at: float = 0.0  # When it last had a job or a reservation.
    is_awaited: bool = False  # The command of its phase is running.
    is_stopped: bool = False  # The stop command has succeeded.
    stop_at: float = 0.0  # When to run the stop command, or to run it again.
    stop_failure: "Failure | None" = None


class Failure(NamedTuple):
    """How a command or a boot failed."""

    cause: str  # Follows "failed:".
    output: str = ""  # The command's last line, which not everyone may read.
    at: float = 0.0
    repeats: int = 0  # How many failed in a row before it.


class Progress(NamedTuple):
    """What `job why` says about an entry, to those who may read its commands' output and to others."""

    text: str = ""
    without_output: str = ""
    is_failing: bool = False

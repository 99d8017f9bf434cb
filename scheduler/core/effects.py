"""What the core tells the engine.

The core never stores, sends or waits. Each decision becomes an effect, and the engine acts on the effects in order.
"""

from dataclasses import dataclass

from .model import Attempt, Batch, Bot, Estimate, EstimateKey, Holds, Job
from .scaling.entries import StartedBot


@dataclass(slots=True)
class JobAccepted:
    job: Job


@dataclass(slots=True)
class JobChanged:
    """The job's callers, priority or place have changed, or it waits again after an attempt."""

    job: Job


@dataclass(slots=True)
class LeaseGranted:
    job: Job
    waited_seconds: float
    previous_attempt: Attempt | None


@dataclass(slots=True)
class JobEnded:
    """This comes exactly once for each job."""

    job: Job
    fills_cache: bool


@dataclass(slots=True)
class ResultAdded:
    """A cancelled job has gained what its command wrote and used before it was gone."""

    job: Job


@dataclass(slots=True)
class OutputsWanted:
    """The outputs of this ended job have to be kept, because waiting jobs take them as inputs."""

    job_id: int


@dataclass(slots=True)
class OutputsUnwanted:
    job_id: int


@dataclass(slots=True)
class InputsDue:
    """The job waits for nothing but its inputs. Any jobs that follow it back to back need theirs now too."""

    job: Job


@dataclass(slots=True)
class RequestReplaced:
    job: Job


HandoverEffect = OutputsWanted | OutputsUnwanted | InputsDue


@dataclass(slots=True)
class BatchChanged:
    batch_id: int
    batch: Batch | None  # None once its last job has ended.


@dataclass(slots=True)
class BotChanged:
    bot_id: str
    bot: Bot | None  # None once it has been dead for so long that it is forgotten.


@dataclass(slots=True)
class HoldsChanged:
    bot_id: str
    holds: Holds | None  # None if nothing is held any more.


@dataclass(slots=True)
class EstimateChanged:
    key: EstimateKey
    estimate: Estimate | None  # None once it is forgotten.


@dataclass(slots=True)
class StartedBotChanged:
    bot_id: str
    started: StartedBot | None  # None once it has been stopped, and has gone.


@dataclass(slots=True)
class RunBotCommand:
    """Starts or stops a bot on demand. It may run only once the effects before it are stored."""

    bot_id: str
    arguments: tuple[str, ...]
    is_stop: bool


@dataclass(slots=True)
class BotEvent:
    """A line for the bot's history."""

    bot_id: str
    at: float
    kind: str
    detail: str
    instance: str  # The one that it concerns, or empty if it may concern any.


@dataclass(slots=True)
class AnswerBot:
    """If the bot has an update open, it has to be answered now."""

    bot_id: str


Effect = (
    JobAccepted
    | JobChanged
    | LeaseGranted
    | JobEnded
    | ResultAdded
    | RequestReplaced
    | HandoverEffect
    | BatchChanged
    | BotChanged
    | HoldsChanged
    | EstimateChanged
    | StartedBotChanged
    | RunBotCommand
    | BotEvent
    | AnswerBot
)

"""Reads how an attempt ended: whose fault that is, and the words for it."""

from ....common.errors import Code
from ....common.needs.comparisons import AMOUNT_SCALE
from ....common.needs.vocabulary import MEMORY
from ....common.units import format_size
from ....protos.dialect import KILLED_BY_KERNEL
from ..model import Job, Outcome, Reason, State

# A bot reports these codes when the fault is its own, so another bot may do better.
RETRIED_CODES = frozenset(
    {
        Code.UNKNOWN,
        Code.INTERNAL,
        Code.UNAVAILABLE,
        Code.ABORTED,
        Code.RESOURCE_EXHAUSTED,
        Code.DATA_LOSS,
        Code.CANCELLED,
    }
)
RAN_CODES = (Code.OK, Code.DEADLINE_EXCEEDED)


def ending_of(outcome: Outcome) -> tuple[State, Reason]:
    if outcome.code == Code.OK:
        return (State.FAILED, Reason.NonZeroExitCode) if outcome.exit_code else (State.COMPLETED, Reason.NoReason)
    return State.FAILED, Reason.Timeout if outcome.code == Code.DEADLINE_EXCEEDED else Reason.JobLaunchFailure


def has_failed(outcome: Outcome) -> bool:
    """Whether the command ran, and then failed or timed out."""
    return outcome.code == Code.DEADLINE_EXCEEDED or (outcome.code == Code.OK and bool(outcome.exit_code))


def cause_of(job: Job, outcome: Outcome) -> str:
    """How the job's last attempt ended, for one that is not the bot's fault."""
    killer = job.attempts[-1].usage.killer
    if outcome.code or not killer:
        return outcome.message if outcome.code else f"exit code {outcome.exit_code or 0}"
    if killer == KILLED_BY_KERNEL:
        return "killed by the kernel, because the bot ran out of memory"
    stated = dict(job.demand.needs.resources).get(MEMORY, 0) // AMOUNT_SCALE
    return f"killed for using more than its {format_size(stated)} of memory" if stated else "killed for its memory"

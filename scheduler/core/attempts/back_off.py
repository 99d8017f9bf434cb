"""Says how long a job pauses before another attempt, so that a passing fault does not use up all of them at once."""

from ....common.errors import Code
from ..model import Bot, Job

FIRST_SECONDS = 1.0
SECONDS_MAX = 60.0
# Our own bot waits for room before it reports. Others fail at once, and only time can make room for them.
SHORTAGE_FACTOR = 10


def back_off_seconds(job: Job, bot: Bot, code: int, *, has_other_bot: bool, now: float) -> float:
    """The pause after `bot` has failed to launch the job, or handed it back, with that code."""
    setbacks = sum(attempt.launch_failed or attempt.handed_back for attempt in job.attempts)
    factor = SHORTAGE_FACTOR if code == Code.RESOURCE_EXHAUSTED and not bot.offer.keeps_results else 1
    if setbacks == factor == 1 and (has_other_bot or job.attempts[-1].handed_back):
        return 0.0
    seconds = min(factor * FIRST_SECONDS * 2.0 ** (setbacks - 1), SECONDS_MAX)
    # The pause must not be what makes the job miss its deadline.
    return max(min(seconds, (job.start_by - now) / 2), 0.0) if job.deadline else seconds

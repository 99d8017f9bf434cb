"""Reports on stderr while a command waits for jobs."""

import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .output import note
from .views import outcome

if TYPE_CHECKING:
    from ..client import Client, Job

# Past this many, more reasons would only bury the progress.
REASONS_SHOWN_MAX = 5


def follow(
    client: "Client",
    ids: Sequence[int],
    *,
    group: str = "",
    timeout: float | None = None,
    on_end: Callable[["Job"], None] = lambda job: None,
) -> list["Job"]:
    """Waits for the jobs, with a line as each ends, and returns them in order. Ctrl-C leaves them running."""
    from ..client import JobState, Reason

    ids = list(dict.fromkeys(ids))
    ended: dict[int, Job] = {}
    reasons_left = REASONS_SHOWN_MAX
    try:
        for job in client.jobs.watch(ids, timeout):
            is_alone = len(ids) == 1
            if job.has_ended:
                ended[job.id] = job
                bot = job.bot or (job.allowed_bots[0] if len(job.allowed_bots) == 1 else "")
                lead = "" if is_alone else f"[{len(ended)}/{len(ids)}] "
                note(f"{lead}job {job.id}{bot and ' on ' + bot}: {outcome(job)}")
                on_end(job)
            elif job.state is JobState.PENDING and reasons_left and (is_alone or job.reason is not Reason.DEPENDENCY):
                if (why := client.jobs.why(job.id)).state is JobState.PENDING:
                    reasons_left -= 1
                    note(f"job {job.id} waits: {why.summary}")
    except KeyboardInterrupt:
        note(f"The work goes on. {how_to_follow([i for i in ids if i not in ended], group)}")
        raise
    return [ended[job_id] for job_id in ids]


def how_to_follow(ids: Sequence[int], group: str) -> str:
    which = f"--group {shlex.quote(group)}" if group else " ".join(map(str, ids))
    return f"Follow it with `matchyard job wait {which}`, or stop it with `matchyard job cancel {which}`."

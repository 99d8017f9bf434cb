"""Waits for jobs on behalf of a command, and reports their progress on stderr."""

import contextlib
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from ..common.errors import NotFound, TimedOut
from .output import note, print_json
from .tally import print_tally
from .views import leased_devices, outcome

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
    reasons_left, last_reason = REASONS_SHOWN_MAX, ""
    ends_at = None if timeout is None else time.monotonic() + timeout
    try:
        for job in client.jobs.watch(ids, timeout):
            is_alone = len(ids) == 1
            if job.has_ended:
                ended[job.id] = job
                lead = "" if is_alone else f"[{len(ended)}/{len(ids)}] "
                note(f"{lead}job {job.id}{_place(job)}: {outcome(job)}")
                on_end(job)
            elif job.state is JobState.PENDING and reasons_left and (is_alone or job.reason is not Reason.DEPENDENCY):
                reasons_left -= 1
                with contextlib.suppress(TimedOut, NotFound):  # The wait itself reports what matters of either.
                    why = client.jobs.why(job.id, None if ends_at is None else max(ends_at - time.monotonic(), 0.2))
                    if why.state is JobState.PENDING and why.summary != last_reason:
                        last_reason = why.summary
                        note(f"job {job.id} waits: {why.summary}")
    except KeyboardInterrupt:
        note(f"The work goes on. {how_to_follow([i for i in ids if i not in ended], group)}")
        raise
    return [ended[job_id] for job_id in ids]


def _place(job: "Job") -> str:
    """Returns text such as ' on lab-1 (phone=R5CT10)'. A job that never started shows the one bot it was meant for."""
    if not job.attempts:
        return f" on {job.allowed_bots[0]}" if len(job.allowed_bots) == 1 else ""
    devices = leased_devices(job.attempts[-1])
    return f" on {job.bot}" + (f" ({devices})" if devices else "")


def with_outputs(client: "Client", jobs: Sequence["Job"]) -> Sequence["Job"]:
    """Fetches the ended jobs again with their outputs. If some have been pruned meanwhile, returns them as given."""
    try:
        return client.jobs.get_many(job.id for job in jobs)
    except NotFound:
        return jobs


def wait_and_exit(
    client: "Client", ids: Sequence[int], *, group: str = "", timeout: float | None = None, as_json: bool = False
) -> NoReturn:
    """Follows the jobs, ends with their tally, and exits with the worst of their codes."""
    from ..client.values import worst_exit_status

    jobs = follow(client, ids, group=group, timeout=timeout)
    # Only a full record says which outputs were not made.
    whole = with_outputs(client, [job for job in jobs if as_json or not job.exit_status])
    if as_json:
        print_json(whole)
    print_tally(list({job.id: job for job in (*jobs, *whole)}.values()))
    sys.exit(worst_exit_status(jobs))


def how_to_follow(ids: Sequence[int], group: str) -> str:
    which = f"--group {shlex.quote(group)}" if group else " ".join(map(str, ids))
    return f"Follow it with `matchyard job wait {which}`, or stop it with `matchyard job cancel {which}`."

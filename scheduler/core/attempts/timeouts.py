"""When the server ends an action that its bot has let run past its timeout.

A bot enforces the timeout first, and its report carries the command's output. So the server judges a lease only on
an update from its bot, after any results in it, and never on a timer: a bot that sends no updates is lost anyway.
Nothing but the job's record and that update is needed, so a restart of the server changes no verdict.
"""

from ....common.units import format_duration
from ..model import Lease, Policy, Report


def overrun(lease: Lease, report: Report | None, policy: Policy, now: float) -> str:
    """Why the job has to end, or nothing. `report` is what the update at hand says of the lease."""
    job = lease.job
    if report and report.is_put_off:
        return ""
    if lease.bot.offer.is_current:
        # The bot may be as late in killing the command as it may be in calling.
        if report is None or not report.running_seconds > job.timeout + report.grace_seconds + policy.bot_timeout:
            return ""
        cause = "its bot did not end it"
    elif now > job.attempts[-1].started_at + job.timeout + policy.transfer_allowance:
        cause = f"its bot still held it {format_duration(policy.transfer_allowance)} later"
    else:
        return ""
    return f"the action timed out after {format_duration(job.timeout)}, and {cause}"

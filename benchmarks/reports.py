"""What a simulated bot tells the core."""

from matchyard.scheduler.core.model import Job, LeaseState, Outcome, Report
from matchyard.scheduler.core.scheduler import Scheduler


def report_success(core: Scheduler, job: Job, now: float) -> None:
    """The job's bot says that it has succeeded, and that its other jobs still run."""
    assert job.lease
    bot = job.lease.bot
    reports = [
        Report(lease.id, LeaseState.COMPLETED if lease.job is job else LeaseState.ACTIVE, Outcome(exit_code=0))
        for lease in core.sessions.answer(bot, now)
    ]
    core.sessions.update(bot, None, None, reports, now)

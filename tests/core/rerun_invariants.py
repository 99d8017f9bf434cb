"""What has to hold for throttles, retries and pre-emption. `rules` is the `Invariants` that knows the requests."""

from collections import Counter

from matchyard.scheduler.core.model import BotStatus, LeaseState, Reason, State


def throttle_of(rules, job):
    spec = rules.requests[job.id][1]
    return job.user, spec.group, spec.max_running


def full_throttles(rules, leases):
    """Checks that none is over its limit, and returns those that are at it."""
    running = Counter(key for lease in leases if (key := throttle_of(rules, lease.job))[2])
    assert all(number <= key[2] for key, number in running.items()), "a group is over its --max-running"
    return {key for key, number in running.items() if number == key[2]}


def check_ending(rules, job):
    retries, used = rules.requests[job.id][1].retries, sum(attempt.retried for attempt in job.attempts)
    assert used <= retries, f"job {job.id} was retried too often"
    if job.reason == Reason.Timeout or (job.reason == Reason.NonZeroExitCode and not job.attempts[-1].usage.killer):
        assert used == retries, f"job {job.id} failed with a retry left"
    if job.reason in (Reason.BotLost, Reason.JobLaunchFailure) and job.attempts:
        assert not job.attempts[-1].preempted_for, f"being pre-empted cost job {job.id} its last attempt"


def check_new_retry(rules, job, attempt, bots, now):
    """A job without devices keeps away from the bot where it has just failed, if another could run it."""
    others = [bot for bot in bots if bot.id not in {one.bot_id for one in job.attempts if one.ended_at}]
    if not attempt.devices and any(bot.session and rules.admits(bot, job, [], now)[0] for bot in others):
        is_away = (attempt.bot_id, "") in job.shape.demand.avoid if job.shape else job.lease.bot.id != attempt.bot_id
        assert is_away, f"job {job.id} may be retried on {attempt.bot_id} although there is another bot"


def check_new_preemption(rules, job, attempt, urgent):
    assert rules.requests[job.id][1].preemptible, f"job {job.id} was stopped without being pre-emptible"
    assert urgent.priority < job.priority, f"job {job.id} gave way to a job that is no more urgent"
    assert [one.preempted_for for one in job.attempts].count(urgent.id) == 1, f"job {job.id} is stopped in a loop"


def check_victims_were_needed(rules, urgent, bot, victims, now):
    """With any one of them spared, the job would not fit beside what stays and what is promised to others."""
    staying = [lease for lease in bot.leases.values() if lease.state != LeaseState.CANCELLED]
    if urgent.shape and set(bot.promises) == {urgent} and not (bot.saving_for or urgent.shape.demand.avoid):
        assert rules.admits(bot, urgent, staying, now)[0], f"stopping jobs made no room for job {urgent.id}"
        for spared in victims:
            assert not rules.admits(bot, urgent, [*staying, spared], now)[0], f"job {spared.job.id} gave way in vain"


def check_nothing_more_should_give_way(rules, core, now):
    """It leaves out what is newer than the last round, and the jobs that some other rule may hold back."""
    bots = core.fleet.bots.values()
    promised = [job for bot in bots for job in bot.promises if job.state == State.PENDING]
    for job in core.jobs.live.values():
        is_limited = job.max_running or job.user in rules.policy.users
        if not job.shape or job in promised or is_limited or job.shape.demand != job.demand or job.queued_at > now - 1:
            continue
        for bot in bots:
            has_changed = any(lease.job.attempts[-1].started_at > now - 1 for lease in bot.leases.values())
            if bot.session and bot.status == BotStatus.OK and not (bot.promises or bot.saving_for or has_changed):
                staying = [lease for lease in bot.leases.values() if lease.state != LeaseState.CANCELLED]
                firm = [lease for lease in staying if not _gives_way(rules, lease.job, job)]
                if len(firm) < len(staying) and not rules.admits(bot, job, staying, now)[0]:
                    assert not rules.admits(bot, job, firm, now)[0], f"nothing on {bot.id} gives way to job {job.id}"


def _gives_way(rules, job, urgent):
    is_first_time = all(attempt.preempted_for != urgent.id for attempt in job.attempts)
    return rules.requests[job.id][1].preemptible and job.priority > urgent.priority and is_first_time

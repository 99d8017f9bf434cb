"""What has to hold after every step, worked out from the jobs' requests and the naive matcher."""

from collections import Counter
from functools import cache

from matchyard.common.needs.vocabulary import MEMORY
from matchyard.scheduler.core.model import BotStatus, LeaseState, Reason, State
from matchyard.scheduler.engine.state.encoding import origin_of
from tests.core import naive, rerun_invariants
from tests.core.rig import pairs
from tests.core.simulated_bot import GRACE_SECONDS, HARDWARE_BY_SOURCE


@cache
def fits(needs, bot_id, hardware, unusable=frozenset(), used=()):
    devices = {handle: pairs(text) for handle, text in hardware.devices if handle not in unusable}
    return naive.fits(pairs(needs), bot_id, pairs(hardware.host), devices, dict(used))


@cache
def resources(text):
    return naive.resources(pairs(text))


def memory_of(bot):
    return resources(HARDWARE_BY_SOURCE[bot.offer.source].host).get(MEMORY, 0)


def expected_memory(job, bot):
    """What the job's estimate holds on that bot."""
    return min(job.shape.demand.expected_memory if job.shape else job.attempts[-1].expected_memory, memory_of(bot))


def held_memory(lease):
    """The lease may be of an earlier attempt, whose process has yet to go."""
    [attempt] = (one for one in lease.job.attempts if one.lease_id == lease.id)
    return min(attempt.expected_memory, memory_of(lease.bot))


def is_watched(job):
    return not job.callers or any(not one.cancelled and (one.watchers or one.detached) for one in job.callers)


def is_giving_way(lease):
    attempt = lease.job.attempts[-1]
    return attempt.lease_id == lease.id and attempt.preempted_for and not attempt.ended_at


def picture(core):
    """All that a restart has to keep."""
    jobs = {
        job.id: (
            (job.demand, job.timeout, job.state, job.priority, job.blockers, job.attempts, job.lease and job.lease.id),
            [(caller.token, caller.cancelled, caller.deleted) for caller in job.callers],
        )
        for job in core.jobs.live.values()
    }
    bots = {bot.id: (bot.session, bot.status, bot.offer, bot.holds) for bot in core.fleet.bots.values()}
    batches = {batch.id: (batch.failures, set(batch.members)) for batch in core.jobs.batches.values()}
    return jobs, bots, core.holds.by_bot, batches


class Invariants:
    def __init__(self, policy):
        self.policy = policy
        self.requests = {}  # Needs as text, and the JobSpec, by job id.
        self.timeouts = {}  # By job id.
        self.held = set()  # What operators have drained or quarantined: a bot id, and a handle or "".
        self.reservations = {}
        self.endings = {}  # Committed.
        self.restarted_at = 0.0
        self._jobs = {}  # The latest object for each id.
        self._seen_leases = set()
        self._seen_reruns = set()

    def note_endings(self, jobs):
        for job in jobs:
            assert job.id not in self.endings, f"job {job.id} ended twice"
            self.endings[job.id] = job
            rerun_invariants.check_ending(self, job)

    def is_overdue(self, job, simulated_bot, now):
        """Whether the server has to end the job's last attempt, by what the bot itself knows."""
        attempt, timeout = job.attempts[-1], self.timeouts[job.id]
        if simulated_bot.hardware.is_current:
            ran = simulated_bot.longest_runs.get(attempt.lease_id, 0)
            return ran > timeout + GRACE_SECONDS + self.policy.bot_timeout
        return now - attempt.started_at > timeout + self.policy.transfer_allowance

    def note_jobs(self, jobs):
        self._jobs.update((job.id, job) for job in jobs)

    def check(self, core, polls, now):
        bots = core.fleet.bots.values()
        leases = [lease for bot in bots for lease in bot.leases.values()]
        live = sorted(lease.job.id for lease in leases if lease.state != LeaseState.CANCELLED or is_giving_way(lease))
        assert live == sorted(job.id for job in core.jobs.live.values() if job.state == State.RUNNING), (
            "each running job has exactly one live lease"
        )
        cancelled = {lease.job.id for lease in leases if lease.job.state == State.CANCELLED}
        assert core.jobs.stopping.keys() <= cancelled, "a job is stopping with no process left"
        running = Counter(lease.job.user for lease in leases)
        caps = {user: limits.running for user, limits in self.policy.users.items()}
        assert all(running[user] <= cap for user, cap in caps.items()), "a user is over the cap"
        queued = [job for job in core.jobs.live.values() if job.state == State.PENDING and self._is_ready(job)]
        queued = [job for job in queued if is_watched(job) and not self._backs_off(job, now)]
        assert {job.id for job in queued} == {i for shape in core.fleet.shapes.values() for i in shape.jobs}
        assert (core.queue.size, core.queue.running) == (len(queued), len(leases))
        by_instance = Counter(job.demand.instance for job in core.jobs.live.values() if job.state == State.RUNNING)
        assert dict(core.placement.running) == dict(by_instance)
        for job in queued:
            is_matched = any(self._fits(job, bot) for bot in bots)
            assert job.reason == (Reason.WaitingForScheduling if is_matched else Reason.NoMatchingBot)
        full = rerun_invariants.full_throttles(self, leases)
        startable = [job for job in queued if running[job.user] != caps.get(job.user)]
        startable = [job for job in startable if rerun_invariants.throttle_of(self, job) not in full]
        self._check_reruns(core, now)
        for bot in bots:
            self._check_leases(bot, now)
            if bot.id in polls and bot.session:
                self._check_nothing_could_start(bot, startable, now)

    def _check_reruns(self, core, now):
        victims = {}
        for job in core.jobs.live.values():
            for attempt in job.attempts[-2:]:
                if (attempt.retried or attempt.preempted_for) and attempt.lease_id not in self._seen_reruns:
                    self._seen_reruns.add(attempt.lease_id)
                    if attempt.retried:
                        rerun_invariants.check_new_retry(self, job, attempt, core.fleet.bots.values(), now)
                    else:
                        urgent = self._jobs[attempt.preempted_for]
                        rerun_invariants.check_new_preemption(self, job, attempt, urgent)
                        if job.lease and is_giving_way(job.lease):
                            victims.setdefault((urgent, job.lease.bot), []).append(job.lease)
        for (urgent, bot), leases in victims.items():
            rerun_invariants.check_victims_were_needed(self, urgent, bot, leases, now)

    def _backs_off(self, job, now):
        if job.retry_at:
            last = job.attempts[-1]
            assert last.launch_failed or last.handed_back, f"job {job.id} backs off for no setback"
            assert job.retry_at <= last.ended_at + 60, f"job {job.id} backs off for too long"
            assert job.reason == Reason.WaitingForScheduling
        return bool(job.retry_at)

    def _is_ready(self, job):
        spec = self.requests[job.id][1]
        earlier_turns = range(job.batch_id, max(spec.after_any, default=0) + 1) if spec.line else ()
        return (
            not (spec.follows or job.input_from)
            and all(self._jobs[other].outcome for other in earlier_turns)
            and all(self._jobs[other].state == State.COMPLETED for other in spec.after)
            and all(self._jobs[other].outcome for other in spec.after_any)
        )

    def _fits(self, job, bot, *room):
        needs, spec = self.requests[job.id]
        return (not spec.bots or bot.id in spec.bots) and fits(
            needs, bot.id, HARDWARE_BY_SOURCE[bot.offer.source], *room
        )

    def _room(self, bot, leases):
        """The devices that cannot be had, and the resources in use."""
        unusable = {handle for lease in leases for handle in lease.devices.values()}
        unusable |= {handle for handle, text in HARDWARE_BY_SOURCE[bot.offer.source].devices if "out-of" in text}
        used = Counter()
        for lease in leases:
            used.update(resources(self.requests[lease.job.id][0]))
            used[MEMORY] += held_memory(lease)
        return frozenset(unusable), tuple(sorted(used.items()))

    def admits(self, bot, job, others, now):
        """Whether the rules let the job start beside `others`, and the devices that it may not have."""
        spec = self.requests[job.id][1]
        unusable, used = self._room(bot, others)
        if not spec.follows:
            unusable |= {handle for bot_id, handle in self.held if bot_id == bot.id}
            name, until = self.reservations.get(bot.id, ("", 0))
            if (bot.id, "") in self.held or bot.holds.bot or spec.reservation != (name if until > now else ""):
                return False, unusable
        is_exclusive = spec.exclusive or any(self.requests[lease.job.id][1].exclusive for lease in others)
        if memory_of(bot):
            is_exclusive |= memory_of(bot) in (expected_memory(job, bot), *map(held_memory, others))
            if expected_memory(job, bot) and dict(used).get(MEMORY, 0) + expected_memory(job, bot) > memory_of(bot):
                return False, unusable
        has_slot = len(others) < (1 if is_exclusive else HARDWARE_BY_SOURCE[bot.offer.source].slots)
        return has_slot and bot.status == BotStatus.OK and self._fits(job, bot, unusable, used), unusable

    def _check_leases(self, bot, now):
        handles = [handle for lease in bot.leases.values() for handle in lease.devices.values()]
        assert len(handles) == len(set(handles)), "a device is held twice"
        for lease in bot.leases.values():
            if lease.id in self._seen_leases:
                continue
            self._seen_leases.add(lease.id)
            job, (needs, spec) = lease.job, self.requests[lease.job.id]
            admits, unusable = self.admits(bot, job, [one for one in bot.leases.values() if one is not lease], now)
            assert admits, f"job {job.id} ({needs}) may not start on {bot.id}"
            devices = {h: pairs(text) for h, text in HARDWARE_BY_SOURCE[bot.offer.source].devices if h not in unusable}
            assert naive.is_assignment(pairs(needs), devices, lease.devices)
            free = sum(bool(one.handed_back or one.retried or one.preempted_for) for one in job.attempts[:-1])
            assert len(job.attempts) - free <= (spec.max_attempts or self.policy.attempts)
            assert origin_of(job).HasField("unmerged_action") == bool(spec.input_from), f"job {job.id} lacks inputs"
            *earlier, _ = job.attempts
            setbacks = [one for one in earlier if one.launch_failed or one.handed_back]
            if len(setbacks) > 1 and setbacks[-1] is earlier[-1] and not job.deadline:
                is_rested = now >= earlier[-1].ended_at + 2 or self.restarted_at >= earlier[-1].ended_at
                assert is_rested, f"job {job.id} did not back off"
            if spec.follows:
                first = self._jobs[spec.follows].attempts[-1]
                assert (first.bot_id, first.devices, first.ended_at) == (bot.id, lease.devices, now)
            else:
                assert self._is_ready(job), f"job {job.id} started before its dependencies ended"
                assert is_watched(job), f"job {job.id} started while nobody watched it"

    def _check_nothing_could_start(self, bot, jobs, now):
        leases = list(bot.leases.values())
        if bot.saving_for:
            assert leases or bot.strays, "an idle bot is saving room"
            assert any(self._fits(job, bot) for job in bot.saving_for.jobs.values()), "a bot is saving room for nothing"
        if bot.strays or len(leases) >= bot.offer.slots:
            return
        for job in jobs:
            has_failed_here = any(one.launch_failed and one.bot_id == bot.id for one in job.attempts)
            has_failed_here |= any(place[0] == bot.id for place in job.shape.demand.avoid)
            is_held_back = bot.saving_for and job.priority >= bot.saving_priority
            is_held_back = is_held_back or any(one is not job and one.priority <= job.priority for one in bot.promises)
            wanted = job.shape.demand
            wants_larger = 0 < memory_of(bot) < wanted.expected_memory and not wanted.takes_small_bot
            if not (has_failed_here or is_held_back or wants_larger) and self._fits(job, bot):
                assert not self.admits(bot, job, leases, now)[0], f"job {job.id} waits while {bot.id} could start it"

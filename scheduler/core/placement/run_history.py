"""What earlier runs of a target say about the next: its time, its memory, and which bot may have its inputs."""

from collections import OrderedDict
from collections.abc import Callable, Mapping

from ....common.limits import GIB
from ....common.lru import LruCache
from ..effects import EstimateChanged
from ..matching.memory_steps import step_of
from ..model import Attempt, Estimate, EstimateKey, Job

TARGETS_REMEMBERED_MAX = 20_000
# Estimates from this size on are counted apart, so that the many small actions of a large build cannot push them out.
LARGE_BYTES = GIB
# An estimate of memory rises at once, and falls by this share of the difference for each success.
FALL_SHARE = 1 / 4
# An estimate is stored only when it would change a decision, so most runs cost no write.
SECONDS_STORED_MIN = 0.25
SECONDS_CHANGE_STORED_MIN = 0.25  # As a share.
REFRESH_SECONDS = 86400.0  # After a restart, the date decides which estimate is dropped first.

_NOTHING = Estimate()
_Table = OrderedDict[EstimateKey, tuple[Estimate, Estimate]]  # The current estimate, and the stored one.


class RunHistory:
    def __init__(self, emit: Callable[[EstimateChanged], None]) -> None:
        self._emit = emit
        self._small, self._large = _Table(), _Table()
        self._last_bots: LruCache[str, str] = LruCache(TARGETS_REMEMBERED_MAX)

    def adopt(self, stored: Mapping[EstimateKey, Estimate]) -> None:
        for key, estimate in sorted(stored.items(), key=lambda item: item[1].learned_at):
            self._keep(key, estimate, estimate)

    def expected_seconds(self, job: Job) -> float:
        return self._estimate(job).seconds

    def expected_memory_bytes(self, job: Job) -> int:
        return self._estimate(job).memory_bytes

    def last_bot(self, job: Job) -> str | None:
        """Where its target ran last, and so where its inputs may still be."""
        return self._last_bots.peek(job.target)

    def learn(self, job: Job, attempt: Attempt, *, has_succeeded: bool) -> None:
        """Only for an attempt whose command ran."""
        if not job.target:
            return
        key, usage = (job.demand.instance, job.target, job.mnemonic), attempt.usage
        earlier, stored = (self._large if key in self._large else self._small).pop(key, (_NOTHING, _NOTHING))
        seconds, memory = earlier.seconds, earlier.memory_bytes
        if not usage.killer:
            took = attempt.ended_at - attempt.started_at
            seconds = (seconds + took) / 2 if seconds else took
        if (peak := usage.peak_memory_bytes) is not None:
            # A command that failed may have stopped short of what it needs.
            memory = max(peak, memory - int((memory - peak) * FALL_SHARE) if has_succeeded else memory)
        estimate = Estimate(seconds, memory, attempt.ended_at)
        if _is_worth_storing(estimate, stored):
            self._emit(EstimateChanged(key, stored := estimate))
        self._keep(key, estimate, stored)
        self._last_bots.put(job.target, attempt.bot_id)

    def _estimate(self, job: Job) -> Estimate:
        key = (job.demand.instance, job.target, job.mnemonic)
        known = self._small.get(key) or self._large.get(key)
        return known[0] if known else _NOTHING

    def _keep(self, key: EstimateKey, estimate: Estimate, stored: Estimate) -> None:
        table = self._large if estimate.memory_bytes >= LARGE_BYTES else self._small
        table[key] = estimate, stored
        if len(table) > TARGETS_REMEMBERED_MAX:
            oldest, (_, stored) = table.popitem(last=False)
            if stored is not _NOTHING:
                self._emit(EstimateChanged(oldest, None))


def _is_worth_storing(estimate: Estimate, stored: Estimate) -> bool:
    return (
        abs(estimate.seconds - stored.seconds) > max(SECONDS_STORED_MIN, stored.seconds * SECONDS_CHANGE_STORED_MIN)
        or step_of(estimate.memory_bytes) != step_of(stored.memory_bytes)
        or (stored is not _NOTHING and abs(estimate.learned_at - stored.learned_at) > REFRESH_SECONDS)
    )

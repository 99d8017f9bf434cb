"""What earlier runs of a target say about the next one: how long it will take, and which bot may have its inputs."""

from ....common.lru import LruCache
from ..model import Attempt, Job

TARGETS_REMEMBERED_MAX = 20_000


class RunHistory:
    def __init__(self) -> None:
        self._run_seconds: LruCache[tuple[str, str], float] = LruCache(TARGETS_REMEMBERED_MAX)
        self._last_bots: LruCache[str, str] = LruCache(TARGETS_REMEMBERED_MAX)

    def expected_seconds(self, job: Job) -> float:
        return self._run_seconds.peek((job.target, job.mnemonic)) or 0.0

    def last_bot(self, job: Job) -> str | None:
        """Where its target ran last, and so where its inputs may still be."""
        return self._last_bots.peek(job.target)

    def learn(self, job: Job, attempt: Attempt) -> None:
        """Only for an attempt whose command ran."""
        if job.target:
            key, seconds = (job.target, job.mnemonic), attempt.ended_at - attempt.started_at
            earlier = self._run_seconds.peek(key)
            self._run_seconds.put(key, seconds if earlier is None else (earlier + seconds) / 2)
            self._last_bots.put(job.target, attempt.bot_id)

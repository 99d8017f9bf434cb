"""Says where a job that runs again had better not go."""

from ..model import Attempt, Job, Place


def _places(attempt: Attempt) -> list[Place]:
    """A command that had devices blames those, and any other blames its bot."""
    return [(attempt.bot_id, handle) for handle in sorted(attempt.devices.values()) or [""]]


def places_to_avoid(job: Job) -> list[frozenset[str | Place]]:
    """Values for `Demand.avoid`, the best first. A job that has failed everywhere still avoids its last place."""
    unlaunched = frozenset[str | Place](attempt.bot_id for attempt in job.attempts if attempt.launch_failed)
    choices: list[list[Place]] = []
    if failed := [_places(attempt) for attempt in job.attempts if attempt.retried]:
        choices = [[place for places in failed for place in places], failed[-1], *([place] for place in failed[-1])]
    return list(filter(None, dict.fromkeys(unlaunched.union(places) for places in (*choices, []))))

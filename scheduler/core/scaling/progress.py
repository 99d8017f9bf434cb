"""Says what is being done about the jobs that wait for an entry's bots."""

from collections.abc import Sequence

from ....common.text import clip, count
from ....common.units import format_duration
from .entries import Failure, OnDemand, Phase, Progress, StartedBot
from .lifecycle import describe, retry_time


def progress_of(
    name: str, entry: OnDemand, bots: Sequence[StartedBot], held: Sequence[str], failure: Failure | None, now: float
) -> Progress:
    """`held` has the ids that cannot be started because of a hold."""
    stuck = next((one for one in bots if one.stop_failure), None)

    def duration(seconds: float) -> str:
        return format_duration(max(round(seconds), 1))

    def text(*, with_output: bool) -> str:
        parts = []
        if since := [one.since for one in bots if one.phase == Phase.STARTING]:
            verb = "is" if len(since) == 1 else "are"
            parts.append(
                f"{count(len(since), 'bot')} of {name} {verb} starting, for {duration(now - min(since))} so far"
            )
        if len(bots) + len(held) >= entry.bots_max:
            limit = f"{name} has reached its maximum of {count(entry.bots_max, 'bot')}"
            others = f" and {len(held) - 1:,} more" if len(held) > 1 else ""
            parts.append(limit + (f", counting the hold on {clip(held[0])}{others}" if held else ""))
        if failure:
            cause, pause = describe(failure, with_output=with_output), retry_time(failure) - now
            again = f", and the next try is in {duration(pause)}" if pause > 0 else ""
            parts.append(f"the last start of {name} failed {duration(now - failure.at)} ago: {cause}{again}")
        if stuck and stuck.stop_failure:
            parts.append(
                f"{clip(stuck.id)} could not be stopped: {describe(stuck.stop_failure, with_output=with_output)}"
            )
        return "; ".join(parts)

    return Progress(text(with_output=True), text(with_output=False), bool(failure or stuck))

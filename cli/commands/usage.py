"""Defines `matchyard usage`, which sums up who and what has used the farm."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from ...common.text import count
from ...common.units import format_hours
from .. import flags
from ..options import open_client
from ..output import local_time, note, print_json, print_table

if TYPE_CHECKING:
    from ...client import UsageRow

GROUPINGS = ["user", "account", "pool", "bot", "device", "mnemonic"]


def _cells(name: str, row: "UsageRow") -> list[str]:
    counts = [f"{number:,}" for number in (row.jobs, row.failed, row.cached)]
    times = row.slot_seconds, row.cpu_seconds, row.wait_seconds, row.wait_seconds / (row.jobs or 1)
    return [name, *counts, *(format_hours(seconds) if seconds else "" for seconds in times)]


@click.command()
@click.option(
    "--by",
    type=click.Choice(GROUPINGS, case_sensitive=False),
    default="user",
    show_default=True,
    help="What each row stands for.",
)
@click.option(
    "--since",
    type=flags.PAST,
    default="7d",
    show_default=True,
    help="Ended from then on: 2031-05-17T18:30, or 2h for that long ago.",
)
@click.option("--until", type=flags.PAST, help="Ended up to then.")
@click.option("--limit", type=flags.POSITIVE, metavar="N", help="Only the N rows with the most slot time.")
@flags.reporting_options
def usage(by: str, since: datetime, until: datetime | None, limit: int | None, as_json: bool) -> None:
    """Sum up the jobs, slot time, CPU time and waiting of a period, in every instance unless one is named.

    A job counts in the hour in which it ended, so the period is widened to whole hours.
    """
    report = open_client().usage(by, since=since, until=until, limit=limit)
    if as_json:
        print_json(report)
        return
    note(f"Jobs that ended from {local_time(report.since) or 'the start'} to {local_time(report.until) or 'now'}")
    rows = [*(_cells(row.name or "(none)", row) for row in report.rows), _cells("(all jobs)", report.total)]
    print_table([by.upper(), "JOBS", "FAILED", "CACHED", "SLOT TIME", "CPU TIME", "WAITING", "MEAN WAIT"], rows)
    if report.rows_left_out:
        note(f"The limit has left out {count(report.rows_left_out, 'row')}.")

"""Defines `matchyard job submit`, which queues a command as one job or as a group of jobs."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...common.errors import MatchyardError
from ...common.text import clip, count
from .. import flags
from ..options import open_client
from ..output import note, print_ids, warn
from ..progress import wait_and_exit
from ..step_flags import read_step, step_options

if TYPE_CHECKING:
    from ...client import Bot, Client

JOBS_DESCRIBED_MAX = 20


# Whatever follows the program's name is the program's, even without `--`.
@click.command(context_settings={"allow_interspersed_args": False})
@step_options
@flags.wait_option
@flags.reporting_options
def submit(wait: bool, as_json: bool, **step: Any) -> None:
    """Queue CMD as a job, and print its id.

    \b
    Examples:
      matchyard job submit --input . --output report.txt -- ./test.sh
      matchyard job submit --each device:phone:model --input-from 7 -- bench
      matchyard job submit --each-env SEED=1..200 --max-running 10 -- ./fuzz.sh
      matchyard job submit -p device:phone:model pixel-8 --then 'bench new' -- bench old
    """
    arguments = step["arguments"]
    if arguments[1:2] == ("--",) and Path(arguments[0]).is_dir():
        raise click.UsageError(f"to run in a copy of a folder, write --input {clip(arguments[0])}")
    client = open_client()
    commands, grouping, options = read_step(client, **step)
    if grouping:
        ids = client.jobs.submit_group(commands, on_warning=warn, **grouping, **options)
    else:
        ids = [client.jobs.submit(commands[0], **options)]
    print_ids(ids, as_json)
    group = ""
    # The jobs are queued, so a failure from here on must not make a script submit them again.
    with contextlib.suppress(MatchyardError):
        if grouping:
            group = client.jobs.get(ids[0]).group
            note(f"{count(len(ids), 'job')} in group {group}")
        describe_submitted(client, ids, step["each"], will_wait=wait)
        name = options["reservation"]
        if name and not any(_is_in_reservation(bot, name) for bot in client.fleet.list(commands[0].needs)):
            warn(f"no bot that fits is in the reservation '{clip(name)}': see `matchyard fleet list`")
    if wait:
        wait_and_exit(client, ids, group=group)


def _is_in_reservation(bot: "Bot", name: str) -> bool:
    return bot.reservation == name or any(device.reservation == name for device in bot.devices)


def describe_submitted(client: "Client", ids: Sequence[int], keys: Sequence[str], *, will_wait: bool) -> None:
    """Says which value of those needs each job got, and warns of those that no bot fits."""
    from ...client import Reason

    last_summary = ""
    for job in client.jobs.get_many(ids[:JOBS_DESCRIBED_MAX]):
        # An older server keeps no sweep, but it has the needs.
        if values := job.sweep.items() or [(key, value) for key in keys for value in job.needs.get(key, ())]:
            note(f"job {job.id} is for {' '.join(f'{key}={value}' for key, value in values)}")
        if job.reason is Reason.NO_MATCHING_BOT and not will_wait:
            if (summary := client.jobs.why(job.id).summary) != last_summary:
                warn(f"job {job.id} waits for a bot that fits: {summary}")
            last_summary = summary

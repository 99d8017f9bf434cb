"""Defines `matchyard job submit`, which queues a command as one job or as a group of jobs."""

import contextlib
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...common.errors import BadRequest, MatchyardError
from ...common.text import clip, count
from .. import flags
from ..options import Parsed, open_client
from ..output import note, print_ids
from ..progress import exit_with_worst_status, follow

if TYPE_CHECKING:
    from ...client import Digest

JOBS_DESCRIBED_MAX = 20


def _split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadRequest(f"cannot split '{clip(text)}' into words: {str(error).lower()}") from None


# Whatever follows the program's name is the program's, even without `--`.
@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, required=True, metavar="-- CMD...")
@click.option("--input", "--input-dir", "folder", type=flags.INPUT_FOLDER, help="A folder to upload and run in.")
@click.option("--input-digest", type=flags.DIGEST, help="A stored folder to run in, from `cas upload-dir`.")
@flags.output_option
@flags.need_options
@flags.run_options
@flags.job_options
@flags.job_ids_option("--after", "after", "Start once this job has succeeded. Repeatable.")
@flags.job_ids_option("--after-any", "after_any", "Start once this job has ended in any way. Repeatable.")
@click.option(
    "--each",
    default="",
    metavar="KEY",
    help="Submit one job for each value of this need: the values given with -p, or else all that the fleet has.",
)
@click.option(
    "--then",
    type=Parsed("command", _split_words),
    multiple=True,
    metavar="'CMD'",
    help="A second job, run straight after on the same bot and devices.",
)
@flags.cache_option
@click.option("--wait", is_flag=True, help="Wait for the end, and exit with the highest exit code.")
@flags.reporting_options
def submit(
    arguments: tuple[str, ...],
    folder: Path | None,
    input_digest: "Digest | None",
    outputs: tuple[str, ...],
    env: tuple[tuple[str, str], ...],
    timeout: float | None,
    grace: float | None,
    each: str,
    then: tuple[list[str], ...],
    cache: bool,
    wait: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Queue CMD as a job, and print its id.

    \b
    Examples:
      matchyard job submit --input . --output report.txt -- ./test.sh
      matchyard job submit --each device:phone:model -- bench
      matchyard job submit -p device:phone:model pixel-8 --then 'bench new' -- bench old
    """
    from ...client import Command, Reason

    if folder and input_digest:
        raise click.UsageError("give --input or --input-digest, not both")
    if arguments[1:2] == ("--",) and Path(arguments[0]).is_dir():
        raise click.UsageError(f"to run in a copy of a folder, write --input {clip(arguments[0])}")
    client = open_client()
    first = Command(
        arguments,
        inputs=folder or input_digest,
        outputs=outputs,
        needs=flags.needs(client),
        env=dict(env),
        timeout=timeout,
        grace=grace,
        cache=cache,
    )
    if each or then:
        commands = [first, *(replace(first, arguments=words) for words in then)]
        ids = client.jobs.submit_group(commands, each=each, back_to_back=bool(then), **options)
    else:
        ids = [client.jobs.submit(first, **options)]
    print_ids(ids, as_json)
    group = ""
    # The jobs are queued, so a failure from here on must not make a script submit them again.
    with contextlib.suppress(MatchyardError):
        jobs = client.jobs.get_many(ids[:JOBS_DESCRIBED_MAX])
        if each or then:
            group = jobs[0].group
            note(f"{count(len(ids), 'job')} in group {group}")
        for job in jobs:
            for value in job.needs.get(each, ()):
                note(f"job {job.id} is for {each}={value}")
            if job.reason is Reason.NO_MATCHING_BOT and not wait:
                note(f"Warning: job {job.id} waits for a bot that fits: {client.jobs.why(job.id).summary}")
        if (name := options["reservation"]) and all(bot.reservation != name for bot in client.fleet.list(first.needs)):
            note(f"Warning: no bot that fits is in the reservation '{clip(name)}': see `matchyard fleet list`")
    if wait:
        exit_with_worst_status(follow(client, ids, group=group))

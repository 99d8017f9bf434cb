"""Defines `matchyard job`, which finds, follows and cancels jobs."""

import codecs
import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...common.errors import NotFound, NotReady
from ...common.text import count
from .. import flags, views
from ..options import DURATION, connection_options, open_client, verbose_option
from ..output import note, print_ids, print_json, print_json_list, relay, say
from ..progress import wait_and_exit
from .job_diff import diff
from .job_outputs import outputs
from .job_pipeline import pipeline
from .job_submit import submit

if TYPE_CHECKING:
    from ...client import LogChunk

_one_job = click.argument("job_id", type=flags.JOB_ID, metavar="ID")
_some_jobs = click.argument("ids", type=flags.JOB_ID, nargs=-1, required=True, metavar="ID...")
_chosen_jobs = flags.combine_options(
    click.argument("ids", type=flags.JOB_ID, nargs=-1, metavar="[ID]..."),
    click.option("--group", multiple=True, metavar="NAME", help="The jobs of any of these groups."),
    click.option("--tag", multiple=True, metavar="TAG", help="The jobs that have all of these tags."),
)


@click.group()
@connection_options
@verbose_option
def job() -> None:
    """Submit, follow and manage jobs. A build tool's action is a job too."""


job.add_command(submit)
job.add_command(diff)
job.add_command(pipeline)
job.add_command(outputs)


@job.command("list")
@flags.job_ids_option("--id", "id", "With this id.")
@click.option("--name", multiple=True, metavar="NAME", help="With this name.")
@click.option("--user", multiple=True, metavar="NAME", help="From this user.")
@click.option("--account", multiple=True, metavar="NAME", help="Recorded under this account.")
@click.option("--group", multiple=True, metavar="NAME", help="In this group or build invocation.")
@click.option("--tag", multiple=True, metavar="TAG", help="With this tag, and all others given.")
@click.option("--pool", multiple=True, metavar="NAME", help="That asked for this pool.")
@click.option("--reservation", multiple=True, metavar="NAME", help="In this reservation.")
@flags.list_option("--bot", "bot", "ID", "That ran on this bot, or is pinned to it.")
@flags.list_option("--state", "state", "STATE", "PENDING, RUNNING, COMPLETED, FAILED or CANCELLED.")
@click.option("--since", type=flags.PAST, help="Submitted from then on: 2031-05-17T18:30, or 2h for that long ago.")
@click.option("--until", type=flags.PAST, help="Submitted up to then.")
@click.option("--limit", type=flags.POSITIVE, default=100, metavar="N", show_default=True, help="Jobs on a page.")
@click.option("--page", default="", metavar="TOKEN", help="Go on from an earlier page.")
@click.option("--all", "everything", is_flag=True, help="Print every page.")
@flags.reporting_options
def list_jobs(limit: int, page: str, everything: bool, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first, of every instance unless one is named.

    A filter given several times takes any of its values, except that all tags have to be there.
    """
    if everything and page:
        raise click.UsageError("give --all or --page, not both")
    client = open_client()
    show = print_json_list if as_json else views.print_jobs
    if everything:
        show(client.jobs.list(**filters))
        return
    found = client.jobs.page(limit, page, **filters)
    show(found.jobs)
    if found.next_page:
        note(f"There are more: add --page {shlex.quote(found.next_page)}, or --all.")


@job.command()
@_some_jobs
@flags.reporting_options
def show(ids: tuple[int, ...], as_json: bool) -> None:
    """Show all that is known of some jobs, with each attempt."""
    jobs = open_client().jobs.get_many(ids)
    if as_json:
        print_json(jobs)
    else:
        views.print_each(jobs, views.print_job)


@job.command()
@_one_job
@flags.reporting_options
def why(job_id: int, as_json: bool) -> None:
    """Say why a job waits, or how it ended."""
    explanation = open_client().jobs.why(job_id)
    if as_json:
        print_json(explanation)
        return
    say(f"Job {job_id} is {explanation.state}" + (f" ({explanation.reason})" if explanation.reason else ""))
    views.print_explanation(explanation)


@job.command()
@_one_job
@click.option("-f", "--follow", "keep_following", is_flag=True, help="Go on printing until the job ends.")
@click.option(
    "--attempt",
    type=flags.POSITIVE,
    metavar="N",
    help="Print this attempt, as numbered by `job show`.  [default: the latest]",
)
@flags.reporting_options
def logs(job_id: int, keep_following: bool, attempt: int | None, as_json: bool) -> None:
    """Print a job's stdout to stdout and its stderr to stderr, while it runs or afterwards.

    A terminal gets colours but no other control codes; a pipe or file gets every byte.
    With --json, each piece is one JSON object on a line.
    """
    chunks = open_client().jobs.logs(job_id, follow=keep_following, attempt=attempt)
    if as_json:
        _print_json_lines(chunks)
        return
    for chunk in chunks:
        if attempt not in (None, chunk.attempt):
            note(f"job {job_id} has started again: attempt {chunk.attempt}")
        attempt = chunk.attempt
        relay(chunk.stream, chunk.data)


def _print_json_lines(chunks: Iterable["LogChunk"]) -> None:
    # A chunk may end within a character, so each stream keeps a decoder.
    decoders: dict[tuple[int, str], codecs.IncrementalDecoder] = {}

    def emit(attempt: int, stream: str, text: str) -> None:
        if text:
            click.echo(json.dumps({"attempt": attempt, "stream": stream, "text": text}))

    for chunk in chunks:
        decoder = decoders.setdefault((chunk.attempt, chunk.stream), codecs.getincrementaldecoder("utf-8")("replace"))
        emit(chunk.attempt, chunk.stream, decoder.decode(chunk.data))
    for source, decoder in decoders.items():
        emit(*source, decoder.decode(b"", final=True))


@job.command()
@_chosen_jobs
@click.option("--latest", is_flag=True, help="Leave out each job that has a later copy from `job retry` among them.")
@click.option("--timeout", type=DURATION, help="Give up after this long, with exit code 1. The jobs go on.")
@flags.reporting_options
def wait(
    ids: tuple[int, ...], group: tuple[str, ...], tag: tuple[str, ...], latest: bool, timeout: float, as_json: bool
) -> None:
    """Wait for jobs to end, name those that failed, and exit with the highest of their exit codes.

    A job that timed out counts as 124; one that was cancelled or could not be run, as 1.
    """
    if not (ids or group or tag):
        raise click.UsageError("say which jobs to wait for: by id, --group or --tag")
    client = open_client()
    if latest and not (group or tag):
        raise click.UsageError("--latest chooses among the jobs of a --group or a --tag")
    if group or tag:
        find = client.jobs.latest if latest else client.jobs.list
        ids = tuple(sorted(found.id for found in find(id=ids, group=group, tag=tag)))
        if not ids:
            raise NotFound("no job has that group and those tags: `matchyard job list` shows what there is")
    wait_and_exit(client, ids, group=group[0] if len(group) == 1 and not tag else "", timeout=timeout, as_json=as_json)


@job.command()
@_chosen_jobs
@flags.reporting_options
def cancel(ids: tuple[int, ...], group: tuple[str, ...], tag: tuple[str, ...], as_json: bool) -> None:
    """Cancel jobs, stop those that are running, and print the ids of those cancelled."""
    if not (ids or group or tag):
        raise click.UsageError("say which jobs to cancel: by id, --group or --tag")
    cancelled = open_client().jobs.cancel(ids, group=group, tag=tag)
    print_ids(cancelled, as_json)
    note(f"Cancelled {count(len(cancelled), 'job')}." if cancelled else "No such job is pending or running.")


@job.command()
@_chosen_jobs
@click.option("--priority", type=flags.PRIORITY, required=True, metavar="N", help="Lower runs sooner.")
@flags.reporting_options
def update(ids: tuple[int, ...], group: tuple[str, ...], tag: tuple[str, ...], priority: int, as_json: bool) -> None:
    """Change jobs that wait, and print their ids. It is an error if a job named by its id no longer waits."""
    if not (ids or group or tag):
        raise click.UsageError("say which jobs to change: by id, --group or --tag")
    client = open_client()
    print_ids(changed := client.jobs.update(ids, group=group, tag=tag, priority=priority), as_json)
    if not (group or tag) and (left := sorted(set(ids).difference(changed))):
        raise NotReady(f"job {left[0]} is {client.jobs.get(left[0]).state}, and only a waiting job can be changed")
    note(f"Changed {count(len(changed), 'job')}." if changed else "No such job is waiting.")


@job.command()
@_chosen_jobs
@click.option("--failed", is_flag=True, help="Only those that failed, or waited for one that did.")
@click.option("--rerun", is_flag=True, help="Run them even if the cache has their results, and replace those.")
@flags.wait_option
@flags.request_id_option
@flags.reporting_options
def retry(
    ids: tuple[int, ...],
    group: tuple[str, ...],
    tag: tuple[str, ...],
    failed: bool,
    rerun: bool,
    wait: bool,
    request_id: str,
    as_json: bool,
) -> None:
    """Submit ended jobs again, and print the new ids.

    Jobs that are retried together keep their dependencies on each other, their pairs and their order.
    --group, --tag and --failed leave out the jobs that have been retried already.
    """
    if not (ids or group or tag):
        raise click.UsageError("say which jobs to retry: by id, --group or --tag")
    client = open_client()
    print_ids(
        new_ids := client.jobs.retry(ids, group=group, tag=tag, failed=failed, rerun=rerun, request_id=request_id),
        as_json,
    )
    if not new_ids:
        note("Nothing to retry: no such job has failed, or each has been retried already.")
    elif wait:
        wait_and_exit(client, new_ids)


@job.command()
@click.option("--older-than", type=DURATION, required=True, help="How long ago they ended, such as 7d; 0 for all.")
@flags.reporting_options
def prune(older_than: float, as_json: bool) -> None:
    """Forget ended jobs, of every instance. Those that wait or run are kept."""
    pruned = open_client().jobs.prune(older_than)
    if as_json:
        print_json({"pruned": pruned})
    else:
        say(f"Pruned {count(pruned, 'job')}.")


@job.command()
@_one_job
@click.argument("folder", type=flags.NEW_FOLDER, metavar="DIR")
@flags.reporting_options
def reproduce(job_id: int, folder: Path, as_json: bool) -> None:
    """Lay out a job's inputs in DIR/inputs, and write DIR/run.sh, which runs its command here."""
    script = open_client().jobs.reproduce(job_id, folder)
    if as_json:
        print_json({"script": script})
    else:
        say(str(script))

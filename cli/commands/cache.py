"""Defines `matchyard cache`, which looks into the action cache and repairs it."""

from typing import TYPE_CHECKING, Any

import click

from ...common.errors import NotFound
from ...common.text import count
from .. import flags, views
from ..options import connection_options, open_client, verbose_option
from ..output import local_time, note, print_json, print_record, print_table, say

if TYPE_CHECKING:
    from ...client import Digest

_one_entry = flags.combine_options(
    click.argument("action", type=flags.DIGEST, required=False),
    click.option("--job", type=flags.JOB_ID, help="The entry of this job's action, in the job's instance."),
    flags.reporting_options,
)


def _check_named(action: "Digest | None", job: int | None) -> None:
    if (action is None) == (job is None):
        raise click.UsageError("give either an action's digest or --job")


@click.group()
@connection_options
@verbose_option
def cache() -> None:
    """Look into the action cache, and remove wrong results from it."""


@cache.command()
@_one_entry
def show(action: "Digest | None", job: int | None, as_json: bool) -> None:
    """Show what an action's cached result holds, and who wrote it."""
    _check_named(action, job)
    entry = open_client().cache.get(action, job=job)
    if as_json:
        print_json(entry)
        return
    way = f"job {entry.job_id}" if entry.job_id else "an upload"
    fields = {
        "Instance": entry.instance_name,
        "Writer": "not known: an earlier release stored it"
        if entry.writer is None
        else f"{entry.writer}, through {way}",
        "Bot": entry.bot,
        "Stored": local_time(entry.stored_at),
        "Last used": local_time(entry.used_at),
        "Exit code": entry.exit_code,
        "Stdout": entry.stdout if entry.stdout and entry.stdout.size else "",
        "Stderr": entry.stderr if entry.stderr and entry.stderr.size else "",
        "Not served": f"the store lacks {count(entry.missing_blobs, 'blob')} of it" if entry.missing_blobs else "",
    }
    print_record(f"Cached result of {entry.action}", fields)
    if entry.outputs:
        say("")
        views.print_outputs(entry.outputs)


@cache.command()
@_one_entry
def remove(action: "Digest | None", job: int | None, as_json: bool) -> None:
    """Remove an action's cached result, so that the action runs again."""
    _check_named(action, job)
    removed = open_client().cache.remove(action, job=job)
    if as_json:
        print_json({"removed": removed})
    elif removed:
        say("Removed the cached result.")
    else:
        raise NotFound("that action has no cached result: check --instance-name, or name it with --job")


@cache.command()
@click.option("--instance", multiple=True, metavar="NAME", help="Those of this instance; '' for the default one.")
@click.option("--bot", multiple=True, metavar="ID", help="Those that this bot made.")
@click.option("--writer", multiple=True, metavar="USER", help="Those that this user uploaded, or whose jobs made them.")
@click.option("--since", type=flags.PAST, help="Stored from then on: 2031-05-17T18:30, or 2h for that long ago.")
@click.option("--until", type=flags.PAST, help="Stored up to then.")
@click.option("--all", "everything", is_flag=True, help="Needed to purge without any filter.")
@click.option("--include-unknown", is_flag=True, help="Also an earlier release's entries that may pass the filters.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@flags.reporting_options
def purge(instance: tuple[str, ...], dry_run: bool, as_json: bool, **filters: Any) -> None:
    """Remove the cached results that pass all of the filters. A filter given several times takes any of its values."""
    purged = open_client().cache.purge(instance=instance or None, dry_run=dry_run, **filters)
    if as_json:
        print_json(purged)
        return
    say(f"{'Would remove' if dry_run else 'Removed'} {count(purged.entries, 'cached result')}.")
    if dry_run and purged.examples:
        rows = [
            [local_time(one.stored_at), one.instance_name, one.writer, one.bot, one.job_id, one.action]
            for one in purged.examples
        ]
        print_table(["STORED", "INSTANCE", "WRITER", "BOT", "JOB", "ACTION"], rows, spare=["ACTION"])
    if purged.unknown:
        note(f"{purged.unknown:,} more are from an earlier release and may pass: add --include-unknown to take them.")

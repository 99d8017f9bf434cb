"""Defines `matchyard job outputs`, which downloads or lists what a job or a group has made."""

import sys
from pathlib import Path

import click

from .. import flags, views
from ..options import open_client
from ..output import note, print_json, say, warn


@click.command()
@click.argument("job", required=False, metavar="ID")
@click.argument("folder", type=flags.NEW_FOLDER, required=False, metavar="[DIR]")
@click.option("--group", multiple=True, metavar="NAME", help="In place of ID: each job of this group, into DIR/ID.")
@click.option("--output-directory", type=flags.NEW_FOLDER, default=".", help="The same as DIR.")
@click.option("--list", "only_list", is_flag=True, help="Print their digests, and download nothing.")
@flags.reporting_options
def outputs(
    job: str | None, folder: Path | None, group: tuple[str, ...], output_directory: Path, only_list: bool, as_json: bool
) -> None:
    """Download a job's outputs into DIR, or here, and print their paths.

    With --group, it exits with 1 if it had to skip a job, because that has not ended or its outputs are gone.
    """
    if group:
        if folder or only_list:
            raise click.UsageError("--group takes a folder, and neither an ID nor --list")
        _download_group(group, flags.NEW_FOLDER.convert(job, None, None) if job else output_directory, as_json)
        return
    if job is None:
        raise click.UsageError("say whose outputs to fetch: by id or --group")
    job_id, client = flags.JOB_ID.convert(job, None, None), open_client()
    if only_list:
        (print_json if as_json else views.print_outputs)(client.jobs.outputs(job_id))
        return
    paths = client.jobs.download(job_id, folder or output_directory)
    if not paths:
        note(f"Job {job_id} left no outputs.")
    if as_json:
        print_json(paths)
        return
    for path in paths:
        say(str(path))


def _download_group(group: tuple[str, ...], folder: Path, as_json: bool) -> None:
    skipped: list[str] = []
    by_job = open_client().jobs.download_group(group, folder, on_warning=skipped.append)
    if as_json:
        print_json(by_job)
    else:
        for paths in by_job.values():
            for path in paths:
                say(str(path))
    for text in skipped:
        warn(text)
    sys.exit(bool(skipped))

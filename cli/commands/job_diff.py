"""Defines `matchyard job diff`, which says why an action ran."""

import click

from .. import flags
from ..options import open_client
from ..output import note, print_json, print_table, say

_DIGEST_CHARS = 12


def _short(part: str, value: str) -> str:
    """The start of a file's hash is enough to see that it differs."""
    digest, space, rest = value.removeprefix("blake3/").partition(" ")
    return digest[:_DIGEST_CHARS] + space + rest if part == "INPUT" else value


@click.command()
@click.argument("job_id", type=flags.JOB_ID, metavar="ID")
@click.argument("other", type=flags.JOB_ID, required=False)
@click.option("--values", is_flag=True, help="Also show the values of variables, unless they are named like secrets.")
@flags.reporting_options
def diff(job_id: int, other: int | None, values: bool, as_json: bool) -> None:
    """Say why a job ran: compare it with the last run of the same target and output, or with the job OTHER."""
    found = open_client().jobs.diff(job_id, other, with_values=values)
    if as_json:
        print_json(found)
        return
    first, *others = found.causes
    say(
        f"Job {job_id} did not run: {first.text}."
        if first.kind == "CACHE_HIT"
        else f"Job {job_id} ran because {first.text}."
    )
    for step in first.steps:
        say(f"  through {step.path}, which job {step.job_id} made, and job {step.other_id} before it")
    for cause in others:
        say(f"Also, {cause.text}.")
    if found.other_id is None:
        return
    say("")
    if not found.differences:
        say(f"No difference from job {found.other_id} can be shown.")
        return
    say(f"Differences from job {found.other_id}:")
    rows = [
        [one.part.lower(), one.change.lower(), one.name, _short(one.part, one.before), _short(one.part, one.after)]
        for one in found.differences
    ]
    print_table(["PART", "CHANGE", "NAME", "BEFORE", "AFTER"], rows)
    if found.has_more:
        note("There are more differences than these.")

"""Defines the flags of `job submit` that are also the keys of a step in a pipeline's file, and reads them."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..common.errors import BadRequest
from ..common.text import clip
from . import flags
from .options import F, Parsed
from .sweep_values import parse_each_env

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..client import Client, Command, Digest, InputFrom, Step

# In a pipeline, the context's `meta` has the earlier steps by name under this key.
EARLIER_STEPS = "earlier steps"


def _split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadRequest(f"cannot split '{clip(text)}' into words: {str(error).lower()}") from None


def _parse_jobs(text: str) -> "list[int | Step]":
    """Takes lists too, as in `3,4` or the output of `job submit --each`."""
    steps: Mapping[str, Step] | None = click.get_current_context().meta.get(EARLIER_STEPS)
    words = text.replace(",", " ").split() or [text]
    if steps is not None and (unknown := [word for word in words if word not in steps and not word.isdigit()]):
        known = f"the earlier steps are {clip(', '.join(steps), 400)}" if steps else "this is the first step"
        raise BadRequest(f"there is no earlier step '{clip(unknown[0])}': {known}")
    return [steps[word] if steps and word in steps else flags.parse_job_id(word) for word in words]


def _parse_input_from(text: str) -> "InputFrom":
    from ..client import InputFrom

    jobs, _, folder = text.partition(":")
    return InputFrom(_parse_jobs(jobs), folder, by_id=jobs.rstrip().endswith(","))


def _jobs_option(flag: str, help_text: str) -> "Callable[[F], F]":
    def flatten(ctx: click.Context, param: click.Parameter, lists: tuple[list[object], ...]) -> list[object]:
        return [job for listed in lists for job in listed]

    jobs = Parsed("id", _parse_jobs)
    return click.option(flag, type=jobs, multiple=True, callback=flatten, metavar="JOB", help=help_text)


step_options = flags.combine_options(
    click.argument("arguments", nargs=-1, required=True, metavar="-- CMD..."),
    click.option(
        "--input",
        "--input-dir",
        "folders",
        type=flags.INPUT_FOLDER,
        multiple=True,
        help="A folder to upload and run in. Several inputs are merged.",
    ),
    click.option(
        "--input-digest",
        "digests",
        type=flags.DIGEST,
        multiple=True,
        help="A stored folder to run in, from `cas upload-dir`. Repeatable.",
    ),
    click.option(
        "--input-from",
        type=Parsed("jobs", _parse_input_from),
        multiple=True,
        metavar="JOB[,JOB...][:DIR]",
        help="Start once these jobs have succeeded, with their outputs in DIR, or in DIR/ID for several. Repeatable.",
    ),
    flags.output_option,
    flags.need_options,
    flags.run_options,
    flags.job_options,
    _jobs_option("--after", "Start once this job has succeeded. Repeatable."),
    _jobs_option("--after-any", "Start once this job has ended in any way. Repeatable."),
    click.option(
        "--each",
        multiple=True,
        metavar="KEY",
        help="Submit one job for each value of this need: the values given with -p, or else all that the fleet has.",
    ),
    click.option(
        "--each-env",
        type=Parsed("values", parse_each_env),
        multiple=True,
        metavar="NAME=VALUES",
        help="Submit one job for each value of this variable, as in a,b,c or 1..200. Several make the product.",
    ),
    click.option(
        "--then",
        type=Parsed("command", _split_words),
        multiple=True,
        metavar="'CMD'",
        help="A second job, run straight after on the same bot and devices.",
    ),
    flags.cache_option,
)


def read_step(
    client: "Client",
    arguments: tuple[str, ...],
    folders: tuple[Path, ...],
    digests: "tuple[Digest, ...]",
    outputs: tuple[str, ...],
    env: tuple[tuple[str, str], ...],
    timeout: float | None,
    grace: float | None,
    each: tuple[str, ...],
    each_env: tuple[tuple[str, list[str]], ...],
    then: tuple[list[str], ...],
    cache: bool,
    **options: Any,
) -> "tuple[list[Command], dict[str, Any], dict[str, Any]]":
    """Returns the commands, the keywords of `submit_group` that make them a group, if any, and the `JobOptions`."""
    from ..client import Command

    if len(dict(each_env)) < len(each_env):
        raise BadRequest("--each-env names one variable twice: give all of its values in one list")
    first = Command(
        arguments,
        inputs=[*folders, *digests],
        outputs=outputs,
        needs=flags.needs(client),
        env=dict(env),
        timeout=timeout,
        grace=grace,
        cache=cache,
    )
    grouping = {"each": list(filter(None, each)), "each_env": dict(each_env), "back_to_back": bool(then)}
    commands = [first, *(replace(first, arguments=words) for words in then)]
    return commands, grouping if any(grouping.values()) else {}, options

"""Defines `matchyard execute`, which runs an action in the way that a build tool does."""

import signal
import sys
from pathlib import Path

import click

from ...common.text import count
from ...common.units import format_duration
from .. import flags
from ..options import connection_options, open_client, verbose_option
from ..output import note, print_json, print_json_list, relay, say
from ..root_and_command import WithOptionalRoot, root_and_command


@click.group()
@connection_options
@verbose_option
def execute() -> None:
    """Run a command remotely and wait for it."""


@execute.command(cls=WithOptionalRoot)
@click.argument("words", nargs=-1, required=True, metavar="[INPUT_ROOT] -- CMD...")
@flags.need_options
@flags.output_option
@click.option(
    "--output-file",
    "output_files",
    type=(str, bool),
    multiple=True,
    metavar="PATH EXECUTABLE",
    help="A file that the command makes, and whether to make its download executable (true or false). Repeatable.",
)
@click.option("--output-directory", type=flags.NEW_FOLDER, default=".", help="Where outputs land.  [default: here]")
@flags.run_options
@flags.cache_option
@flags.request_id_option
@flags.reporting_options
def command(
    words: tuple[str, ...],
    outputs: tuple[str, ...],
    output_files: tuple[tuple[str, bool], ...],
    output_directory: Path,
    env: tuple[tuple[str, str], ...],
    timeout: float | None,
    grace: float | None,
    priority: int,
    cache: bool,
    request_id: str,
    as_json: bool,
) -> None:
    """Run CMD on a bot, in a copy of the folder INPUT_ROOT, or else in an empty one.

    Prints its output as it comes, downloads its outputs, and exits with its code (124 if it timed out).
    Ctrl-C cancels it. After INPUT_ROOT, `--` is needed only if CMD has an option that is also listed here.

    \b
    Example:
      matchyard execute command -p os=linux --output hello . cc -o hello hello.c
    """
    from ...client import Command

    input_root, arguments = root_and_command(words)
    client = open_client()
    work = Command(
        arguments,
        inputs=input_root,
        outputs=[*outputs, *dict(output_files)],
        needs=flags.needs(client),
        env=dict(env),
        timeout=timeout,
        grace=grace,
        cache=cache,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = client.execute(
        work,
        priority=priority,
        download_to=output_directory,
        executable=dict(output_files),
        on_output=None if as_json else relay,
        on_progress=note,
        request_id=request_id,
    )
    if as_json:
        print_json(result)
    if result.timed_out:
        note(f"Error: the command timed out{f' after {format_duration(timeout)}' if timeout else ''}")
    elif not result.exit_code:
        for path in sorted(set(work.outputs).difference(output.path for output in result.outputs)):
            note(f"Warning: the command did not make {path}")
    # A redirected stderr should hold the command's own output and little else.
    if sys.stderr.isatty() or click.get_current_context().meta.get("verbosity"):
        place = "answered from the cache" if result.cached else f"ran on {result.bot}"
        fetched = f"; {count(len(result.downloaded), 'output')} in {output_directory}" if result.downloaded else ""
        note(f"{f'job {result.job_id} ' if result.job_id else ''}{place}{fetched}")
    sys.exit(result.exit_status)


@execute.command("request-dummy")
@click.option("--number", type=flags.POSITIVE, default=1, metavar="N", show_default=True, help="How many to send.")
@click.option("--wait-for-completion", "wait", is_flag=True, help="Wait for them, and exit with 1 if any fails.")
@flags.need_options
@flags.reporting_options
def request_dummy(number: int, wait: bool, as_json: bool) -> None:
    """Queue actions that do nothing, which any bot completes, and print their operations."""
    client = open_client()
    operations = client.request_dummies(number, needs=flags.needs(client), wait=wait)
    if as_json:
        print_json_list(operations)
    else:
        for operation in operations:
            ending = f"failed: {operation.error}" if operation.error else f"completed on {operation.bot}"
            say(f"{operation.name}  {ending if operation.done else 'queued'}")
    sys.exit(any(operation.error for operation in operations))

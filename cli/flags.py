"""Defines the flags that describe a job and its needs, which `execute`, `explain`, `job` and `fleet` share."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..common.errors import BadRequest
from ..common.limits import MIB, PRIORITY_MAX, PRIORITY_MIN
from ..common.moments import parse_moment
from ..common.text import clip
from ..common.units import format_size
from .options import DURATION, F, Parsed, connection_options, json_option, verbose_option
from .output import note
from .pair_option import PairOption

if TYPE_CHECKING:
    from ..client import Client, Digest

LARGE_INPUT_FILES = 2000
LARGE_INPUT_BYTES = 100 * MIB


def parse_job_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise BadRequest(f"'{clip(text)}' is not a job id: an id is the number that `job submit` printed")
    return int(text)


def _parse_digest(text: str) -> "Digest":
    from ..storage.digests import Digest

    return Digest.parse(text)


def _parse_input_folder(text: str) -> Path:
    """Warns about a large folder, because a checkout's `.git` and `.venv` are easily forgotten and slow to send."""
    FOLDER.convert(text, None, None)
    files = size = 0
    for parent, _, names in os.walk(text):
        files += len(names)
        with contextlib.suppress(OSError):  # The upload says what cannot be read.
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
        if files > LARGE_INPUT_FILES or size > LARGE_INPUT_BYTES:
            amount = f"{LARGE_INPUT_FILES:,} files" if files > LARGE_INPUT_FILES else format_size(LARGE_INPUT_BYTES)
            note(f"The input folder '{clip(text)}' holds over {amount}. All of it is sent, hidden files too.")
            break
    return Path(text)


def _parse_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise BadRequest(f"'{clip(text)}' is not NAME=VALUE, nor the name of a variable that is set here")
    return name, value if equals else os.environ[name]


PAST = Parsed("time", parse_moment)
FUTURE = Parsed("time", lambda text: parse_moment(text, ahead=True))
LATER_BY = Parsed("duration", lambda text: parse_moment(text, ahead=True, is_length=True))
JOB_ID = Parsed("id", parse_job_id)
DIGEST = Parsed("digest", _parse_digest)
PRIORITY = click.IntRange(PRIORITY_MIN, PRIORITY_MAX)
POSITIVE = click.IntRange(min=1)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
INPUT_FOLDER = Parsed("directory", _parse_input_folder)
NEW_FOLDER = click.Path(file_okay=False, path_type=Path)


def combine_options(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Makes one decorator out of several. `--help` shows the options in this order."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _gather_need(ctx: click.Context, param: click.Parameter, value: object) -> None:
    ctx.meta[f"needs {param.name}"] = value


def list_option(flag: str, name: str, metavar: str, help_text: str) -> Callable[[F], F]:
    """Defines a repeatable flag, each of whose values may be a list with commas between."""

    def flatten(ctx: click.Context, param: click.Parameter, lists: tuple[str, ...]) -> list[str]:
        return [item.strip() for listed in lists for item in listed.split(",")]

    return click.option(flag, name, multiple=True, callback=flatten, metavar=f"{metavar},...", help=help_text)


def job_ids_option(flag: str, name: str, help_text: str) -> Callable[[F], F]:
    """Defines a repeatable flag that takes lists of ids, as in `--id 3,4` or the output of `job submit --each`."""
    ids = Parsed("id", lambda text: [parse_job_id(part) for part in text.replace(",", " ").split() or [text]])

    def flatten(ctx: click.Context, param: click.Parameter, lists: tuple[list[int], ...]) -> list[int]:
        return [job_id for listed in lists for job_id in listed]

    return click.option(flag, name, type=ids, multiple=True, callback=flatten, metavar="JOB", help=help_text)


_NEED: dict[str, Any] = {"multiple": True, "expose_value": False}

# The command reads these with `needs`.
need_options = combine_options(
    click.option(
        "-p",
        "--platform-property",
        cls=PairOption,
        nargs=2,
        metavar="KEY VALUE",
        help="A property that the bot has to have, also written KEY=VALUE. Repeatable.",
        callback=_gather_need,
        **_NEED,
    ),
    click.option(
        "--preset",
        metavar="NAME",
        help="A named set of needs from the server's configuration.",
        callback=_gather_need,
        **_NEED,
    ),
    click.option(
        "--pool",
        metavar="NAME",
        help="Run in this pool. If repeated, any of the pools will do.",
        callback=_gather_need,
        **_NEED,
    ),
)
reporting_options = combine_options(json_option, connection_options, verbose_option)
run_options = combine_options(
    click.option(
        "--env",
        type=Parsed("variable", _parse_variable),
        multiple=True,
        metavar="NAME=VALUE",
        help="An environment variable; NAME alone passes on its value here. Repeatable.",
    ),
    click.option("--timeout", type=DURATION, help="Stop the command after it has run this long, such as 90s or 2h."),
    click.option("--grace", type=DURATION, help="How long a stopped command has between SIGTERM and SIGKILL."),
    click.option("--priority", type=PRIORITY, default=0, metavar="N", help="Lower runs sooner."),
)
output_option = click.option(
    "--output", "outputs", multiple=True, metavar="PATH", help="A file or folder that the command makes. Repeatable."
)
cache_option = click.option(
    "--cache", is_flag=True, help="Use the cached result of an identical earlier run, or else cache this one."
)
wait_option = click.option("--wait", is_flag=True, help="Wait for the end, and exit with the highest exit code.")
request_id_option = click.option(
    "--request-id", default="", metavar="ID", help="Makes this safe to repeat: the same ID queues nothing twice."
)
# Their names are the keywords of `JobOptions`.
job_options = combine_options(
    click.option("--name", default="", metavar="NAME", help="What to call it in listings."),
    click.option("--group", default="", metavar="NAME", help="A group to list, wait for or cancel together."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="A label to filter by. Repeatable."),
    click.option("--account", default="", metavar="NAME", help="An account to record the job under."),
    click.option("--deadline", type=DURATION, help="Fail a job that has not started within this long."),
    click.option(
        "--max-attempts",
        type=POSITIVE,
        metavar="N",
        help="How many times to try if the bot is lost or cannot launch the job.",
    ),
    click.option(
        "--retries",
        type=click.IntRange(min=0),
        default=0,
        metavar="N",
        help="Run a command that fails again, up to N times, on another device or bot if there is one.",
    ),
    click.option("--max-running", type=POSITIVE, metavar="N", help="Run at most N jobs of the group at once."),
    click.option("--preemptible", is_flag=True, help="Stop and queue again if that lets a more urgent job start."),
    click.option("--reservation", default="", metavar="NAME", help="Run on the bots of this reservation."),
    list_option("--bot", "bots", "ID", "Use only these bots. Repeatable."),
    click.option("--exclusive", is_flag=True, help="Take the whole bot."),
    request_id_option,
)


def needs(client: "Client") -> list[tuple[str, str]]:
    """Returns the needs that were given through `need_options`, with the presets expanded."""
    meta = click.get_current_context().meta
    given = list(meta["needs platform_property"])
    if pools := meta["needs pool"]:
        given.append(("pool", "|".join(pools)))
    return client.fleet.expand(meta["needs preset"], given)

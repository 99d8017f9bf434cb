"""Defines `matchyard job pipeline`, which queues the steps of a file as one submission."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...common.errors import BadRequest, MatchyardError, NotFound, NotReady, SetupError
from ...common.text import count
from ...common.toml_file import Node, read_toml
from .. import flags
from ..options import open_client
from ..output import note, print_ids, print_json, warn
from ..progress import wait_and_exit
from ..step_flags import EARLIER_STEPS, read_step, step_options
from .job_submit import describe_submitted

if TYPE_CHECKING:
    from ...client import Client, Pipeline, Step

_is_step_name = re.compile(r"(?!\d+$)\w[\w.-]*").fullmatch


@click.command(context_settings={"allow_interspersed_args": False})
@step_options
def _step(**_: object) -> None:
    """Only parses the flags that a step's keys stand for."""


_OPTIONS = {
    "needs" if "-p" in param.opts else param.opts[0].removeprefix("--"): param
    for param in _step.params
    if isinstance(param, click.Option) and param.name != "request_id"
}
_TABLES = ("needs", "env", "each-env")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--group", default="", metavar="NAME", help="The group of its jobs.  [default: a new one]")
@flags.request_id_option
@flags.wait_option
@flags.reporting_options
def pipeline(file: Path, group: str, request_id: str, wait: bool, as_json: bool) -> None:
    """Queue all the steps in FILE or none, and print their jobs' ids.

    Each table of the TOML file is a step. Its keys are `command`, `needs` and the flags of `job submit`.
    `after`, `after-any` and `input-from` may name earlier steps. Folders are relative to FILE.

    \b
    Example:
      [build]
      input = "src"
      output = "app.apk"
      command = ["./build.sh"]
    \b
      [test]
      input-from = "build"
      each = "device:phone:model"
      command = ["adb", "install", "app.apk"]
    """
    if not (tables := read_toml(file).table()):
        raise SetupError(f"{file} has no steps: begin each with its name, as in [build]")
    client = open_client()
    jobs = client.jobs.pipeline(group=group, request_id=request_id)
    steps: dict[str, Step] = {}
    click.get_current_context().meta[EARLIER_STEPS] = steps
    for name, table in tables.items():
        steps[name] = _add_step(client, jobs, name, table)
    ids = jobs.submit()
    if as_json:
        print_json({name: step.ids for name, step in steps.items()})
    else:
        print_ids(ids, as_json)
    sizes = ", ".join(f"{name} {len(step.ids):,}" for name, step in steps.items())
    note(f"{count(len(ids), 'job')} in group {jobs.group}: {sizes}")
    with contextlib.suppress(MatchyardError):  # The jobs are queued, and a script must not submit them again.
        describe_submitted(client, ids, (), will_wait=wait)
    if wait:
        wait_and_exit(client, ids, group=jobs.group)


def _add_step(client: "Client", jobs: "Pipeline", name: str, table: Node) -> "Step":
    if not _is_step_name(name):
        raise table.error("a step's name has letters, digits, '_', '-' and '.', and is not a number")
    keys = table.table(["command", *_OPTIONS])
    if not (command := keys.pop("command", None)) or not command.value:
        raise table.error('the step needs a command, as in command = ["sh", "build.sh"]')
    if isinstance(command.value, str):
        raise command.error('a command is a list of words: for a shell\'s line, write ["sh", "-c", LINE]')
    words = [word for key, node in keys.items() for word in _flags(key, node)]
    words = [f"--name={name}", *words, "--", *map(_text, command.items())]
    try:
        with _step.make_context(name, words, parent=click.get_current_context()) as ctx:
            commands, grouping, options = read_step(client, **ctx.params)
        return jobs.add(commands, on_warning=lambda text: warn(f"{name}: {text}"), **grouping, **options)
    except click.BadParameter as error:
        faulty = next((node for key, node in keys.items() if _OPTIONS[key] is error.param), table)
        raise faulty.error(error.message) from None
    except (BadRequest, NotFound, NotReady) as error:
        raise table.error(str(error)) from None


def _flags(key: str, node: Node) -> Iterator[str]:
    option = _OPTIONS[key]
    flag = option.opts[-1]
    if option.is_flag:
        yield from [flag] * node.flag()
    elif key in _TABLES and isinstance(node.value, dict):
        for name, values in node.table().items():
            if key == "each-env" and isinstance(values.value, list):
                yield f"{flag}={name}=" + ",".join(_text(one).replace(",", "\\,") for one in values.items())
            else:
                yield from (f"{flag}={name}={_text(one)}" for one in (_several(values) if key == "needs" else [values]))
    else:
        for one in _several(node) if option.multiple else [node]:
            if key in _TABLES or _text(one):
                yield f"{flag}={os.path.join(node.file.parent, _text(one)) if key == 'input' else _text(one)}"
            else:
                raise one.error("this is empty: give a value, or leave the key out")


def _several(node: Node) -> list[Node]:
    return node.items() if isinstance(node.value, list) else [node]


def _text(node: Node) -> str:
    if isinstance(node.value, float):
        raise node.error("put a fraction in quotes, or 15.10 would become 15.1")
    if "\0" in (text := str(node.value).lower() if isinstance(node.value, int) else node.text()):
        raise node.error("this holds a NUL character")
    return text

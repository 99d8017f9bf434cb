"""Defines the options for connecting, logging and JSON that most commands share, and opens the client from them."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..common.errors import BadRequest
from ..common.limits import SLOTS_MAX
from ..common.units import parse_duration, parse_size

if TYPE_CHECKING:
    from ..client.client import Client
    from ..client.connection import Remote

F = TypeVar("F", bound=Callable[..., Any])

_CONNECTION = {
    "remote": ("URL", "The server, or its replicas with commas between. [default: 127.0.0.1:50051]"),
    "instance-name": ("NAME", "The instance to use."),
    "auth-token": ("FILE", "A file that holds a token or a JWT."),
    "client-key": ("FILE", "The private key for mutual TLS."),
    "client-cert": ("FILE", "The certificate for mutual TLS."),
    "server-cert": ("FILE", "The certificate or authority to trust."),
}


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Lets click read a flag's value with one of our parsers."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except BadRequest as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("duration", parse_duration)
SIZE = Parsed("size", parse_size)


def _variable(flag: str) -> str:
    return "MATCHYARD_" + flag.upper().replace("-", "_")


def _remember(ctx: click.Context, param: click.Parameter, value: object) -> None:
    # `meta` is shared by a group and its subcommands, so the flag may stand at any level.
    if value is not None:
        ctx.meta[param.opts[0]] = value


def connection_options(command: F) -> F:
    """Adds `--remote` and the other connection flags. The command reads them with `remote()`."""
    for flag, (metavar, text) in reversed(_CONNECTION.items()):
        help_text = f"{text} [env: {_variable(flag)}]"
        command = click.option(f"--{flag}", metavar=metavar, help=help_text, expose_value=False, callback=_remember)(
            command
        )
    return command


def connection_value(flag: str) -> str:
    """Returns one connection setting: the last flag given, or else its environment variable, or else ""."""
    given: str | None = click.get_current_context().meta.get(f"--{flag}")
    return os.environ.get(_variable(flag), "") if given is None else given


def remote() -> "Remote":
    from ..client.connection import Remote

    return Remote.from_environment(**{flag.replace("-", "_"): connection_value(flag) for flag in _CONNECTION})


def exit_cleanly_on_signals() -> None:
    """Makes SIGTERM and SIGHUP end a command as an error would, so that it leaves no half-written download behind."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # A program has called the command from a thread.
                signal.signal(number, lambda number, _: sys.exit(128 + number))


def open_client() -> "Client":
    """Returns a client that is closed when the command ends."""
    from ..client.client import Client

    start_logging()
    exit_cleanly_on_signals()
    return click.get_current_context().with_resource(Client(remote()))


def _raise_verbosity(ctx: click.Context, param: click.Parameter, value: int) -> None:
    ctx.meta["verbosity"] = ctx.meta.get("verbosity", 0) + value


verbose_option = click.option(
    "-v", "--verbose", count=True, expose_value=False, callback=_raise_verbosity, help="Log more."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
sandbox_option = click.option(
    "--sandbox",
    type=click.Choice(["auto", "none", "bwrap", "rootfs"]),
    default="auto",
    show_default=True,
    help="How the bot isolates jobs.",
)


def _parse_image_prefix(text: str) -> str:
    from ..common.needs.image_names import parse_prefix

    return parse_prefix(text)


pull_images_option = click.option(
    "--pull-images",
    type=Parsed("prefix", _parse_image_prefix),
    multiple=True,
    metavar="REGISTRY[/PREFIX]",
    help="Pull each container-image that is there, and run its jobs in it. '*' is any public registry. Repeatable.",
)
registry_auth_option = click.option(
    "--registry-auth",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="A Docker config.json with the logins for --pull-images.",
)


persistent_workers_option = click.option(
    "--persistent-workers",
    type=click.IntRange(0, SLOTS_MAX),
    default=0,
    metavar="N",
    help="Keep up to this many of Bazel's persistent workers alive between actions.  [default: none]",
)


def check_registry_auth(pull_images: tuple[str, ...], registry_auth: Path | None) -> None:
    if registry_auth and not pull_images:
        raise click.UsageError("--registry-auth needs --pull-images")


log_format_option = click.option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True, help="How to log."
)


def start_logging(log_format: str = "text", *, service: bool = False) -> None:
    """Sets up the log. A server or bot always logs its events, while other commands log only warnings without `-v`."""
    from ..common.logs import configure

    configure(click.get_current_context().meta.get("verbosity", 0) + service, as_json=log_format == "json")

"""This is the entry point of `matchyard`. A command's module is imported only when it runs, so `--help` is quick."""

import difflib
import importlib
import io
import os
import sys
from typing import Any

import click
from click.shell_completion import CompletionItem

from ..common.errors import MatchyardError
from ..common.text import printable
from .options import connection_options, verbose_option

EXIT_INTERRUPTED = 130

# Each command is listed with its module in `commands/`, its name in that module, and the line that `--help` shows.
COMMANDS = {
    "up": ("server", "up", "Start a server and one local bot."),
    "server": ("server", "server", "Start a server."),
    "bot": ("bot", "bot", "Start a bot that runs jobs on this machine."),
    "execute": ("execute", "execute", "Run a command remotely and wait for it."),
    "explain": ("explain", "explain", "Show which bots fit some needs, and why the others do not."),
    "job": ("job", "job", "Submit, follow and manage jobs."),
    "build": ("build", "build", "Find builds, and see their failures and tests."),
    "fleet": ("fleet", "fleet", "Inspect and manage bots and their devices."),
    "usage": ("usage", "usage", "Sum up jobs, slot time, CPU time and waiting by user, bot and so on."),
    "cache": ("cache", "cache", "Look into the action cache, and remove wrong results from it."),
    "cas": ("cas", "cas", "Upload, download and check blobs."),
    "migrate": ("migrate", "migrate", "Move a server's data to PostgreSQL and S3."),
    "token": ("token", "token", "Create, list and revoke access tokens."),
    "completion": ("completion", "completion", "Print the script that completes commands in your shell."),
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, attribute, _ = COMMANDS[cmd_name]
        command: click.Command = getattr(importlib.import_module(f".commands.{module}", __package__), attribute)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            for near in difflib.get_close_matches(args[0], COMMANDS, n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {near!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, _, summary) in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(name, help=row[2]) for name, row in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(EXIT_INTERRUPTED)
        except click.MissingParameter:
            raise
        except click.BadParameter as error:
            # The command was well formed, so its usage would be of no help.
            click.echo(f"Error: {printable(error.format_message())}", err=True)
            ctx.exit(error.exit_code)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="matchyard")
@connection_options
@verbose_option
def cli() -> None:
    """Remote execution for builds and device labs."""


def main() -> None:
    # gRPC's own log repeats, less clearly, what we report; and we never use gRPC in a forked child.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # A stream is None after `>&-`. Opened in this order, each gets its own descriptor back before a socket can.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="matchyard")
    except MatchyardError as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(1)
    except OSError as error:
        # Any other error comes from this machine, such as a full disk behind stdout.
        place = f"{error.filename}: " if error.filename else ""
        click.echo(f"Error: {printable(place + (error.strerror or str(error)))}", err=True)
        sys.exit(1)

"""Writes `docs/cli.md` from the commands' own help. `make reference` runs it."""

import click

from matchyard.cli.main import cli
from matchyard.cli.options import connection_options, verbose_option
from tests.harness import ROOT

PATH = ROOT / "docs" / "cli.md"
WIDTH = 116

_INTRODUCTION = """# Command line

This page is what `--help` prints. `make reference` writes it.

The options of `matchyard` itself work before or after any command that connects, and are listed only here. Results go
to stdout and progress to stderr. Sizes are written like `500MB` or `20GiB`, and durations like `90s`, `1h30m` or `7d`.
"""


@click.command()
@connection_options
@verbose_option
def _shared():
    pass


def _sections(command, name, parent=None):
    context = command.context_class(command, parent, name, terminal_width=WIDTH, max_content_width=WIDTH)
    if parent:
        shared = {option.name for option in _shared.params} | {"help"}
        formatter = context.make_formatter()
        command.format_usage(context, formatter)
        command.format_help_text(context, formatter)
        own = [option for option in command.get_params(context) if option.name not in shared]
        if records := [record for option in own if (record := option.get_help_record(context))]:
            with formatter.section("Options"):
                formatter.write_dl(records)
        command.format_epilog(context, formatter)
        text = formatter.getvalue()
    else:
        text = command.get_help(context)
    yield f"{'###' if parent and parent.parent else '##'} {context.command_path}\n\n```\n{text.rstrip()}\n```\n"
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from _sections(command.get_command(context, child), child, context)


def reference():
    return "\n".join([_INTRODUCTION, *_sections(cli, "matchyard")])


if __name__ == "__main__":
    PATH.write_text(reference())

"""Reads the words of `execute command`, which are options, a folder that may be absent, and the command."""

import itertools
import re
from pathlib import Path

import click

from ..common.text import clip
from . import flags
from .output import note

_COMMAND_WORDS = "words after --"


class WithOptionalRoot(click.Command):
    """Supplies a missing `--`, and remembers where it stood. Nothing else tells `FOLDER -- CMD` from `-- CMD`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing and (command := self._unmarked_command(ctx, args)):
            args = [*args[: -len(command)], *self._marked(ctx, command)]
        if "--" in args:
            ctx.meta[_COMMAND_WORDS] = len(args) - args.index("--") - 1
        return super().parse_args(ctx, args)

    def _unmarked_command(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Returns the words from the program's name on, unless `--` comes before them."""
        parser = self.make_parser(ctx)
        parser.allow_interspersed_args = False

        def after_options(words: list[str]) -> list[str]:
            rest = parser.parse_args(list(words))[0].get("words")
            return list(rest) if isinstance(rest, tuple) and "--" not in words[: -len(rest)] else []

        if not (words := after_options(args)):
            return []
        if "--" not in words and not Path(words[0]).is_dir() and set(ctx.help_option_names).isdisjoint(words):
            raise click.BadParameter(f"'{clip(words[0])}' is not a folder: to run in an empty one, put `--` before it")
        return after_options(words[1:])

    def _marked(self, ctx: click.Context, command: list[str]) -> list[str]:
        """Options that are all ours stay ours, as they always were. A mixture is refused."""
        names = {name for param in self.get_params(ctx) for name in param.opts}
        options = [word for word in itertools.takewhile("--".__ne__, command[1:]) if re.match("-.", word)]
        ours = [word for word in options if word.partition("=")[0] in names or re.fullmatch("-v+", word)]
        program = clip(command[0])
        advice = f"put `--` before {program}, and Matchyard's options before that"
        if len(ours) < len(options):
            if ours:
                raise click.BadParameter(f"'{clip(ours[0])}' may be for {program} or for Matchyard: {advice}")
            return ["--", *command]
        if ours or "--" in command:
            note(f"Warning: '{clip([*ours, '--'][0])}' goes to Matchyard. If it is for {program}, {advice}.")
        return command


def root_and_command(words: tuple[str, ...]) -> tuple[Path | None, tuple[str, ...]]:
    ctx, first = click.get_current_context(), words[0]
    # No program is a folder, so a path to one is the root even after `--`.
    is_path_to_folder = ("/" in first or first == ".") and Path(first).is_dir()
    if len(words) == ctx.meta.get(_COMMAND_WORDS) and not is_path_to_folder:
        return None, words
    if len(words) == 1:
        raise click.BadParameter("give the command after `--`, as in `execute command . -- ls`")
    return flags.INPUT_FOLDER.convert(first, None, ctx), words[1:]

"""Defines an option that takes a key and a value, either as `-p os linux` or as `-p os=linux`."""

import re
from typing import Any

import click

from ..common.text import clip

_JOINED = re.compile(r"([^=<>]*?)(!?=|[<>])(.*)", re.DOTALL)
_USUAL_KEY = re.compile(r"[\w .:/@+-]+")
# The need's own spelling of each comparison.
_PREFIXES = {"=": "", "!=": "!", ">": ">", "<": "<"}


class PairOption(click.Option):
    """Click takes a fixed number of words for an option. So its parser is told of one, and this takes any second."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        super().add_to_parser(parser, ctx)
        parsed = parser._long_opt[self.opts[-1]]
        store = parsed.process
        parsed.nargs = 1
        parsed.process = lambda word, state: store(self._pair(word, state.rargs, ctx), state)

    def _pair(self, word: str, rest: list[str], ctx: click.Context) -> tuple[str, str]:
        """A key may itself have `=` or `<` in it, if it cannot be taken for the other form."""
        has_arguments = any(isinstance(parameter, click.Argument) for parameter in ctx.command.params)
        is_followed = bool(rest) and not rest[0].startswith("-")
        joined = _JOINED.fullmatch(word)
        if joined and is_followed and not (has_arguments and _USUAL_KEY.fullmatch(joined[1])):
            return word, rest.pop(0)
        if joined:
            key, sign, value = joined.groups()
            if key and value:
                return key, _PREFIXES[sign] + value
        elif rest and rest[0] != "--":
            return word, rest.pop(0)
        lacking = "key" if joined and not joined[1] else "value"
        raise click.BadParameter(f"'{clip(word)}' lacks its {lacking}: write {self.opts[0]} KEY=VALUE", ctx, self)

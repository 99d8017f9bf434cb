"""Lets a command take its flags from the TOML file that `--config` names. Each key is a flag's long name."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ..common.toml_file import Node, read_toml

_ORIGIN = "command line"


class ConfigurableCommand(click.Command):
    """A flag overrides the file. One that takes a name and a value overrides only the file's values for that name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ORIGIN] = list(args), dict(ctx.meta)
        given = self.make_parser(ctx).parse_args(list(args))[0]
        if not isinstance(path := given.get("config"), str) or given.get("help") is True or ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        options = {
            max(option.opts, key=len).lstrip("-"): option
            for option in self.params
            if isinstance(option, click.Option) and not option.hidden and option.name != "config"
        }
        defaults = ctx.default_map = {
            str(options[key].name): _value(options[key], node, ctx)
            for key, node in read_toml(Path(path)).table(options).items()
            if f"--{key}" not in ctx.meta  # A connection flag may stand before the command's name.
        }
        rest = super().parse_args(ctx, args)
        for option in options.values():
            if option.nargs == 2 and (name := str(option.name)) in defaults:
                taken = {key for key, _ in ctx.params[name]}
                kept = [pair for pair in option.type_cast_value(ctx, defaults[name]) if pair[0] not in taken]
                ctx.params[name] = (*kept, *ctx.params[name])
        return rest


def parse_again(ctx: click.Context) -> click.Context:
    """Returns a context for the same command line, with what the file holds now."""
    args, meta = ctx.meta[_ORIGIN]
    fresh = click.Context(ctx.command, info_name=ctx.info_name)
    fresh.meta.update(meta)
    with fresh.scope(cleanup=False):
        ctx.command.parse_args(fresh, list(args))
    return fresh


def _value(option: click.Option, node: Node, ctx: click.Context) -> Any:
    """Returns what the command line would have given for the option, once that is known to be valid."""
    if option.is_flag:
        return node.flag()
    if option.count:
        return node.number(0, 9)
    found: list[tuple[Any, Node]]
    if option.nargs == 2:
        kind = option.type.types[1] if isinstance(option.type, click.Tuple) else option.type
        found = [((name, _word(one, isinstance(kind, click.Path), kind)), one) for name, one in _pairs(node)]
    else:
        is_path = isinstance(option.type, click.Path) or option.metavar == "FILE"
        found = [(_word(one, is_path, option.type), one) for one in (_each(node) if option.multiple else [node])]
    for value, one in found:
        try:
            option.type_cast_value(ctx, [value] if option.multiple else value)
        except click.BadParameter as error:
            raise one.error(error.message) from None
    return [value for value, _ in found] if option.multiple else found[0][0]


def _each(node: Node) -> list[Node]:
    return node.items() if isinstance(node.value, list) else [node]


def _pairs(node: Node) -> Iterator[tuple[str, Node]]:
    """Reads a table, in which a list repeats its key."""
    if not isinstance(node.value, dict):
        raise node.error('expected a table, such as { NAME = "VALUE" }')
    for name, values in node.table().items():
        if not name or "\0" in name:
            raise values.error("a name cannot be empty, or hold a NUL character")
        for one in _each(values):
            yield name, one


def _word(node: Node, is_path: bool, kind: Any) -> Any:
    if kind.name == "properties" and isinstance(node.value, dict):
        return [(key, _text(one)) for key, one in _pairs(node)]
    text = _text(node)
    return str(node.file.parent / os.path.expanduser(text)) if is_path and text else text


def _text(node: Node) -> str:
    """A fraction has to be quoted, or version 15.10 would turn into 15.1."""
    text = str(node.value).lower() if isinstance(node.value, int) else node.text()
    if "\0" in text:
        raise node.error("text cannot hold a NUL character")
    return text

"""Defines `matchyard token`, which works directly on the server's database, whether or not the server is running."""

import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from ...common.errors import SetupError
from ...common.text import checked_text, natural_key
from ..flags import combine_options
from ..options import json_option
from ..output import local_time, note, print_json, print_table, say
from .server import data_dir_option, store_option

if TYPE_CHECKING:
    from ...scheduler.database.connections import Database

T = TypeVar("T")
ROLES = ("viewer", "client", "cache-writer", "bot", "operator")

_store_options = combine_options(data_dir_option, store_option)


def _with_database(
    data_dir: Path, url: str, work: Callable[["Database"], Awaitable[T]], *, may_create: bool = False
) -> T:
    import asyncio

    from ...scheduler.database.opening import open_database
    from ...scheduler.database.sqlite import FILE_NAME

    if not (url or (data_dir / FILE_NAME).exists()):
        if not may_create:
            raise SetupError(f"{data_dir} is not a server's data folder: name yours with --data-dir, or pass --store")
        note(f"Making a new database in {data_dir}: the server has to use this --data-dir.")

    async def run() -> T:
        async with open_database(data_dir, url, fsync=True, may_upgrade=False) as database:
            return await work(database)

    return asyncio.run(run())


@click.group()
def token() -> None:
    """Manage the tokens that `matchyard server --auth` accepts. Give the same --data-dir or --store as the server."""


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), required=True, help="What its holder may do.")
@click.option("--instance", "instances", multiple=True, metavar="NAME", help="Limit it to this instance. May repeat.")
@_store_options
@json_option
def create(name: str, role: str, instances: tuple[str, ...], data_dir: Path, store: str, as_json: bool) -> None:
    """Print a new token for the user or bot NAME. It cannot be shown again."""
    from ...scheduler.access.tokens import create_token
    from ...scheduler.identity import Identity, Role

    identity = Identity(name, Role(role), frozenset(map(checked_text, instances)) or None)
    secret = _with_database(data_dir, store, lambda database: create_token(database, identity), may_create=True)
    if as_json:
        print_json({"name": name, "token": secret})
    else:
        say(secret)


@token.command("list")
@_store_options
@json_option
def list_tokens(data_dir: Path, store: str, as_json: bool) -> None:
    """Show each token's name and rights."""
    from ...scheduler.database.tokens import read_all

    tokens = _with_database(data_dir, store, lambda database: database.read(read_all))
    rows = [
        (name, role, None if instances is None else sorted(instances), datetime.fromtimestamp(created_at, UTC))
        for (name, role, instances), _, created_at in sorted(tokens, key=lambda one: natural_key(one.identity.name))
    ]
    if as_json:
        print_json([dict(zip(("name", "role", "instances", "created_at"), row, strict=True)) for row in rows])
    else:
        print_table(
            ("NAME", "ROLE", "CREATED", "INSTANCES"),
            (
                (name, role, local_time(created_at), ", ".join(map(repr, instances)) if instances else "all")
                for name, role, instances, created_at in rows
            ),
        )


@token.command()
@click.argument("name")
@_store_options
def revoke(name: str, data_dir: Path, store: str) -> None:
    """Revoke the token of NAME. Running servers refuse it within a second."""
    from ...scheduler.access.tokens import PREFIX
    from ...scheduler.database.tokens import remove

    if re.fullmatch(PREFIX + "[0-9a-f]{64}", checked_text(name)):
        raise SetupError("give the token's name, from `matchyard token list`, and not the token itself")
    _with_database(data_dir, store, lambda database: database.write(lambda session: remove(session, name)))
    note(f"Revoked the token of {name}.")

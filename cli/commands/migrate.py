"""Defines `matchyard migrate`, which copies a server's data to PostgreSQL and S3."""

import json
import time
from pathlib import Path

import click

from ...common.text import count
from ..options import json_option, start_logging
from ..output import note
from .server import blobs_option, data_dir_option, store_option

PROGRESS_EVERY_SECONDS = 2.0


@click.command()
@data_dir_option
@store_option
@blobs_option
@json_option
def migrate(data_dir: Path, store: str, blobs: str, as_json: bool) -> None:
    """Copy a stopped server's jobs, cache, tokens and blobs to PostgreSQL and S3.

    The data folder keeps all that it had. If this is interrupted, run it again.
    """
    import asyncio

    from ...scheduler.replicas.migration import migrate

    if not store:
        raise click.UsageError("name the database to move to with --store postgresql://…")
    start_logging()
    said_at = time.monotonic()

    def say(progress: str) -> None:
        nonlocal said_at
        if time.monotonic() - said_at > PROGRESS_EVERY_SECONDS:
            said_at = time.monotonic()
            note(progress)

    moved = asyncio.run(migrate(data_dir, store, blobs, say))
    if as_json:
        click.echo(json.dumps(moved._asdict()))
        return
    counts = [count(moved.jobs, "job"), count(moved.cached_results, "cached result"), count(moved.tokens, "token")]
    click.echo(f"Moved {', '.join(counts)} and {count(moved.blobs, 'blob')}.")
    if moved.damaged_blobs:
        click.echo(f"Left behind {count(moved.damaged_blobs, 'damaged blob')}, which clients will upload again.")
    if not blobs:
        click.echo("Without --blobs, the blobs stay in the data folder: keep the server's --data-dir.")

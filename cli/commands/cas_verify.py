"""Defines `matchyard cas verify`, which checks the blobs in a server's data folder."""

import json
from pathlib import Path

import click

from ...common.paths import user_data_dir
from ...common.text import count
from ...common.units import format_size
from ..options import json_option


@click.command()
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="The server's data folder.  [default: the server's default]",
)
@json_option
def verify(data_dir: Path | None, as_json: bool) -> None:
    """Hash every blob of a stopped server, and drop those that are damaged.

    Exits with 1 if any was damaged. Clients upload dropped blobs again by themselves.
    """
    import asyncio
    import logging

    from ...storage.server import verify_data_dir

    # The report names each damaged blob, so the log need not.
    logging.getLogger("matchyard.storage").setLevel(logging.ERROR)
    report = asyncio.run(verify_data_dir(data_dir or user_data_dir() / "server"))
    if as_json:
        damaged = list(map(str, report.damaged))
        click.echo(json.dumps({"blobs": report.blobs, "bytes": report.size, "damaged": damaged}))
    else:
        for digest in report.damaged:
            click.echo(f"damaged, and dropped: {digest}")
        summary = f"{count(report.blobs, 'blob')} ({format_size(report.size)})"
        click.echo(f"Checked {summary}: {len(report.damaged) or 'none'} damaged.")
    if report.damaged:
        raise SystemExit(1)

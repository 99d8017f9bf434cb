"""Defines `matchyard explain`, which tries some needs against the live fleet without running anything."""

import click

from .. import flags
from ..options import open_client
from ..output import print_json
from ..views import print_explanation


@click.command()
@flags.need_options
@click.option("--reservation", default="", metavar="NAME", help="Explain a job in this reservation.")
@click.option("--exclusive", is_flag=True, help="Explain a job that takes the whole bot.")
@flags.reporting_options
def explain(reservation: str, exclusive: bool, as_json: bool) -> None:
    """Show which bots fit some needs, and why the others do not. Nothing is run.

    \b
    Example:
      matchyard explain -p os macos -p xcode '>=15.2'
    """
    client = open_client()
    explanation = client.fleet.explain(flags.needs(client), reservation=reservation, exclusive=exclusive)
    (print_json if as_json else print_explanation)(explanation)

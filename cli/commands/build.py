"""Defines `matchyard build`, which shows what build tools have reported."""

import click

from ..options import connection_options, verbose_option


@click.group()
@connection_options
@verbose_option
def build() -> None:
    """Find builds, and see their failures and tests."""

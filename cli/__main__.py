"""Lets `python -m matchyard.cli` run the `matchyard` command."""

from .main import main

main()

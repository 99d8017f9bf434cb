"""The subcommands of `matchyard`. A new one gets a module here and a line in the table in `cli/main.py`."""

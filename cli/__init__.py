"""The `matchyard` command: one file per group, with formatting and no logic."""

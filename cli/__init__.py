"""The `matchyard` command. It parses flags and prints results, and leaves the work to the other packages.

`commands/` has the subcommands. The modules beside it hold the flags and the formatting that they share.
"""

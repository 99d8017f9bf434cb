"""Runs the commands that start and stop bots on demand. The core decides when, in `core/scaling`."""

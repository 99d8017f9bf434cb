"""Stops jobs that were submitted as pre-emptible, to make room for more urgent ones."""

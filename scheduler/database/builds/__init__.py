"""Keeps builds: those that a tool has told of, and those that are known only from their jobs."""

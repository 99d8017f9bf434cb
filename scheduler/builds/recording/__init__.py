"""Turns a stream of build events into the rows of its build."""

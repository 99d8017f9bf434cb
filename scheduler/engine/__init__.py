"""Runs the core: gives it events and the time, stores its decisions, and wakes whoever waits for them."""

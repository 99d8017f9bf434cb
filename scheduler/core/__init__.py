"""Decisions only. An event and `now` go in, effects come out: no IO, clock or randomness."""

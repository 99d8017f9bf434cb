"""Holds what every other package may use, such as errors, limits and units. It imports none of those packages."""

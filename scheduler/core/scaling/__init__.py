"""Decides how many bots each on-demand entry wants, and which of them to start, drain and stop."""

"""Bots' sessions, the leases that they are given, and the results that they report."""

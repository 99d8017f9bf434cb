"""Keeps hourly and daily sums of what ended jobs used, so that a usage report need not read any job."""

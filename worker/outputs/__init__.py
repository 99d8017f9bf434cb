"""Sends back what a command produces: its logs while it runs, and its output files afterwards."""

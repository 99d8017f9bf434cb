"""Reads the settings and the configuration file, and puts the other packages together as a server."""

"""Finds the devices that are attached to the bot, and lends them to leases."""

"""Showing and steering the fleet."""

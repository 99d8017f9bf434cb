"""Matchyard's own protocols, which its client, its bot and its dashboard use."""

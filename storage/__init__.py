"""Digests, trees, compression and blobs at rest. Used by both the server and the bot."""

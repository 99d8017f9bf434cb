"""What the server, the bot and the client all know about blobs: digests, trees, resource names and compression.

The blobs themselves are kept by `storage.server`, which only the server imports.
"""

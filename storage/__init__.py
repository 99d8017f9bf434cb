"""What the server, the bot and the client all know about blobs: digests, trees, resource names and compression.

Keeping blobs is the job of `storage.server`, which only the server imports.
"""

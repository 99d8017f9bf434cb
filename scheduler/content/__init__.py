"""Blobs as the server sees them: served without blocking, pinned while jobs need them."""

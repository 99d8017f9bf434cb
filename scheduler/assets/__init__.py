"""Finds blobs and directories by name, and downloads files for clients. Every replica does this by itself."""

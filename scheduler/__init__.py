"""The server. `docs/architecture.md` follows a call through its packages."""

"""The bot: session, device discovery, staging, sandbox and outputs."""

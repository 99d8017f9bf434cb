"""The bot's session with the server: what the bot says about itself, and the leases that it holds."""

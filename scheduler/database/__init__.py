"""The scheduler's database, in SQLite or PostgreSQL. It holds jobs, bots, tokens and the action cache's table."""

"""Which waiting job goes first, and which free bot gets it."""

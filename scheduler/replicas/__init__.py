"""Several servers on one PostgreSQL: one schedules, and the others forward to it."""

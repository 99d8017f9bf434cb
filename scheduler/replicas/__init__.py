"""Lets several servers share one PostgreSQL database. One of them schedules, and the others forward calls to it."""

"""Database plumbing that the scheduler's database and the blob catalog share."""

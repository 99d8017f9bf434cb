"""Records builds from their events, answers questions about them, and says why their actions ran.

Every replica does this by itself. It reads the tables of jobs, but nothing here enters the scheduler's journal.
"""

"""The ways to run a command. `executor.py` defines the interface that they share."""

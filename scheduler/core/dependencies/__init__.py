"""What jobs wait for besides a bot: their turn in a rollout, and the outputs of other jobs."""

"""What ties jobs to each other: dependencies, pairs, rollouts, shared failures and outputs taken as inputs."""

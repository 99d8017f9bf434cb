"""Works out why an action ran, by comparing it with an earlier run. Nothing is worked out until somebody asks."""

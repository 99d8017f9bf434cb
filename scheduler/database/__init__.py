"""Jobs, bots and the action cache at rest."""

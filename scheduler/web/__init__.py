"""The dashboard, metrics and health, over HTTP."""

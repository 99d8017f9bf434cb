"""The engine's state: the core, the journal that stores its changes, and what waits for them."""

"""Collectives between workers. `Group` is the interface, and the other modules build on it."""

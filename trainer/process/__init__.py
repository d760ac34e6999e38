"""Child processes: starting them, exchanging messages with them, signals and heartbeats."""

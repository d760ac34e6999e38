"""The run directory: its paths, its lock, its logs and atomic writes."""

"""What one process needs to run a model reproducibly: its device, threads, calls and noise."""

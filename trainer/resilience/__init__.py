"""A worker's side of fault tolerance: verifying, saving and restoring the state."""

"""`data=images`."""

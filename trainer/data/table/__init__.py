"""`data=table`."""

"""`data=arrays`."""

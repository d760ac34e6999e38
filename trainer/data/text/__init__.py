"""`data=text`."""

"""`data._target_`."""

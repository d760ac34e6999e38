"""Each peer trains until it is killed, and logs its loss as `train` does."""

"""`callbacks.flops`: the leader counts a step's operations, and the supervisor times them."""

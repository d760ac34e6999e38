"""`callbacks.flops`: rank 0 counts a step's operations, and the supervisor times them."""

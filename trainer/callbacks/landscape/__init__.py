"""`callbacks.landscape`: the loss on planes through the weights, with the run's path on them."""

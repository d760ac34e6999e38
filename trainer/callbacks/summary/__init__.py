"""`callbacks.summary`: rank 0 measures, and the supervisor writes TensorBoard's files."""

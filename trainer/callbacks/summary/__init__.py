"""`callbacks.summary`: the leader measures, and the supervisor writes TensorBoard's files."""

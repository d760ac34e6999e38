"""`callbacks.cluster_monitor`: each rank tells where its time went, and the supervisor compares."""

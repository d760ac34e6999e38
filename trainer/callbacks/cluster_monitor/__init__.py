"""`callbacks.cluster_monitor`: each rank reports where its time went, and stragglers are named."""

cluster_monitor: {}

time_monitor: {}

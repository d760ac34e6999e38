loss_monitor: {}

reduce_lr_on_plateau: {}

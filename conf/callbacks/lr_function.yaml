lr_function: {}

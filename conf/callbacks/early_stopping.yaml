early_stopping: {}

progress: {}

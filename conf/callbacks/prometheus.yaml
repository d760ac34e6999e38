prometheus: {}

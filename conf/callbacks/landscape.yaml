landscape: {}

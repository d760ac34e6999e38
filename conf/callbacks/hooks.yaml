hooks: {}

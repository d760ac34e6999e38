history: {}

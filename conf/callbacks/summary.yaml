summary: {}

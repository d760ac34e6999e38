every: 1epochs

compile: true

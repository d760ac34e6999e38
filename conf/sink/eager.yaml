compile: false

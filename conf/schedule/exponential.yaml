type: exponential

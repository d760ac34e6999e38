type: linear

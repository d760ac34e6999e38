type: adagrad

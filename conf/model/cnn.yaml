type: cnn

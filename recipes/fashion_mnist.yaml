# Ten kinds of clothing, 28x28 grey pixels each: train +experiment=fashion_mnist
# It needs the four IDX files, which `apt install dataset-fashion-mnist` puts at data.path.
epochs: 12
batch_size: 64

data:
  type: images
  path: /usr/share/datasets/fashion-mnist  # its t10k files are the test set
  valid: 0.04
  crop: 1  # the pictures are centred, so larger shifts only pay off in longer runs
  flip: true

model: cnn

optimizer:
  lr: 3e-3
  weight_decay: 0.05

schedule:
  type: linear
  warmup: 400

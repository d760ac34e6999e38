# `fashion_mnist` with a smaller network, Muon and no augmentation, for a good score soon:
#   train +experiment=fashion_mnist_quick
defaults:
  - fashion_mnist

epochs: 3
batch_size: 256

data:
  valid: 0.02
  crop: 0
  flip: false

model:
  type: cnn
  channels: [16, 48]
  convolutions: 1

optimizer:
  type: muon
  lr: 8e-3

schedule:
  warmup: 20

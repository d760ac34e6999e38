# Handwritten digits, 8x8 pixels each: train +experiment=digits
epochs: 40
batch_size: 64

data:
  path: ${shipped:digits.csv}  # credited in data/CREDITS.md
  label: label

model:
  type: mlp
  activation: gelu
  dropout: 0.4  # with the weight decay: 1,438 examples are soon learnt by heart

optimizer:
  lr: 1e-2
  weight_decay: 0.2

schedule: cosine

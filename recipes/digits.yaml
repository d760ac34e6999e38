# Handwritten digits, 8x8 pixels each: train +experiment=digits
epochs: 30

data:
  path: ${shipped:digits.csv}  # credited in data/CREDITS.md
  label: label

model:
  type: mlp
  dropout: 0.2

optimizer:
  lr: 3e-3

schedule: cosine

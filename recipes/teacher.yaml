# The teacher of the recipe `distillation`: train +experiment=teacher run_dir=runs/teacher
epochs: 40
batch_size: 64

data:
  path: ${shipped:digits.csv}  # credited in data/CREDITS.md
  label: label
  test: 0.2

model:
  _target_: digits_distillation.mlp
  hidden: [256, 256]
  dropout: 0.4

optimizer:
  lr: 1e-2
  weight_decay: 0.2

schedule: cosine

# Two inputs and two outputs: train +experiment=two_heads
# From the top and the bottom of a digit, a model names it and draws the rows in between.
# The dataset, the model and the task are in code/digits_two_heads.py.
epochs: 40
batch_size: 64
eval_every: 2epochs

data:
  _target_: digits_two_heads.CutDigits
  table: ${shipped:digits.csv}  # credited in data/CREDITS.md
  label: digit
  test: 0.2

model:
  _target_: digits_two_heads.TwoHeads
  hidden: 128

task:
  _target_: digits_two_heads.NameAndDraw
  drawing_weight: 5.0  # brings the two losses to about one size

optimizer:
  lr: 1e-2
  weight_decay: 0.2

schedule: cosine

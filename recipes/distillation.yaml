# A small network learns from the labels and from a frozen teacher. Make the teacher first:
#   train +experiment=teacher run_dir=runs/teacher
#   train +experiment=distillation
# The code is in code/digits_distillation.py.
epochs: 100
batch_size: 64
eval_every: 5epochs

data:  # as the teacher's, so that it was trained on none of the held-out digits
  path: ${shipped:digits.csv}  # credited in data/CREDITS.md
  label: label
  test: 0.2

model:
  _target_: digits_distillation.Distillation
  # Partial, as the sizes of the data are still to come.
  teacher: {_target_: digits_distillation.mlp, _partial_: true, hidden: [256, 256], dropout: 0.4}
  student: {_target_: digits_distillation.mlp, _partial_: true, hidden: [16]}
  temperature: 4.0
  soft_share: 0.7
  freeze: [teacher.*]  # stored once, and not in each checkpoint
  init_from:
    path: runs/teacher
    add_prefix: teacher.
    strict: false  # the student's tensors are not there

task: from_model

optimizer:
  lr: 1e-2

schedule: cosine

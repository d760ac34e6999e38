# A variational autoencoder of the digits: train +experiment=vae
# The model, in code/digits_vae.py, returns its own loss, and the data needs no label.
epochs: 100
batch_size: 64
eval_every: 5epochs

data:
  path: ${shipped:digits.csv}  # credited in data/CREDITS.md
  ignore: [label]
  normalize: false  # the model reads each pixel as a share of full ink
  test: 0.2

model:
  _target_: digits_vae.Vae
  hidden: 128
  latent: 8

task: from_model

optimizer:
  lr: 3e-3

schedule: cosine

# Spoken words from WAV files: train +experiment=spoken_digits data.folder=recordings
# The folder has one of 16-bit mono files for each class. The code is in code/wav_classifier.py.
# The sizes suit the Free Spoken Digit Dataset, at 8 kHz, by Zohar Jackson and its contributors
# (CC BY-SA 4.0, github.com/Jakobovski/free-spoken-digit-dataset), which does not ship.
epochs: 40
batch_size: 32
eval_every: 2epochs

data:
  _target_: wav_classifier.Recordings
  samples: 8000  # a second
  label: word

model:
  _target_: wav_classifier.cnn
  channels: [16, 32, 64, 64]

task:
  loss: {_target_: wav_classifier.poly_loss, epsilon: 1.0}
  metrics: [accuracy, {_target_: wav_classifier.worst_class_accuracy}]

optimizer:
  lr: 5e-3
  weight_decay: 0.05

schedule: cosine

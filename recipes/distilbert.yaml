# Fine-tune DistilBERT to classify the texts of a table. Needs the extra `huggingface`:
#   train +experiment=distilbert data.path=banking77.csv
# The file is banking_data/train.csv of github.com/PolyAI-LDN/task-specific-datasets.
epochs: 3
batch_size: 16
log_every: 50

data:
  type: text
  label: category
  valid: 0.1

model:
  type: huggingface
  name: distilbert/distilbert-base-uncased

optimizer:
  lr: 1e-4  # twice the usual rate: the new head has many classes to learn

schedule:
  type: linear
  warmup: 10

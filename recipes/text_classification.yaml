# Classify the texts of a table, with no pretrained model:
#   train +experiment=text_classification data.path=banking77.csv
# The file is banking_data/train.csv of github.com/PolyAI-LDN/task-specific-datasets.
epochs: 8

data:
  type: text
  label: category
  valid: 0.1
  test: 0.2

model: text_classifier

schedule: linear

# Income from census answers, UCI's Adult: train +experiment=adult data.path=adult.csv
# The file is `adult.data` under a header line, whose last name is `income`.
data:
  label: income
  test: 0.2

model: tabular  # it takes its sizes and training settings from the table, and stops by itself

task:
  metrics: [accuracy, auc, f1]  # three in four earn less, so accuracy alone flatters

# The prices of ggplot2's diamonds: train +experiment=regression data.path=diamonds.csv
# For a table of your own, add data.label=COLUMN.
data:
  label: price
  test: 0.2

model: tabular

task: regression  # even where the label is a few whole numbers, such as a rating

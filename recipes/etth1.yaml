# A transformer's load and oil temperature, four days ahead: train +experiment=etth1 data.path=ETTh1.csv
# The file is `ETT-small/ETTh1.csv` of ETDataset, by Haoyi Zhou et al.
data:
  horizon: 96
  # 12, 4 and 4 months of 30 days, as in the literature. The rest is unused.
  train: 8640
  valid: 2880
  test: 2880

# Fine-tune MiniLM on pairs of texts, scored or all matching. Needs the extra `huggingface`:
#   train +experiment=similarity data.path=pairs.csv
epochs: 4

data:
  type: text_pairs

model:
  type: huggingface
  name: sentence-transformers/all-MiniLM-L6-v2

schedule:
  type: linear
  warmup: 10

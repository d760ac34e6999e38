# A decoder of 33 million parameters, from scratch, on a billion tokens of documents:
#   train +experiment=pretraining 'data.path=corpus/*.jsonl.zst'
# It is sized for one GPU. The tokenizer needs the extra `huggingface`.
steps: 8000
batch_size: 128  # of 1,024 tokens each
micro_batch_size: 16
eval_every: 500
log_every: 20

data:
  type: text
  tokenizer: distilbert/distilgpt2  # GPT-2's
  context: 1024

model:
  type: decoder
  layers: 8
  width: 384
  heads: 6
  kv_heads: 2
  tied: true  # the embedding is most of so small a model

optimizer:
  type: muon

schedule:
  type: wsd
  warmup: 100
  decay_fraction: 0.4

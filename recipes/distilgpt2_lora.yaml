# Teach DistilGPT2 the style of a text, with LoRA. Needs the extra `huggingface`:
#   train +experiment=distilgpt2_lora data.path=tinyshakespeare.txt
# The file is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
steps: 300
batch_size: 4
eval_every: 100
log_every: 20

data:
  type: text
  context: 64
  valid: 0.01  # scoring a token costs half as much as learning from one

model:
  type: huggingface
  name: distilbert/distilgpt2
  lora:
    rank: 8

optimizer:
  lr: 1e-3

schedule: linear

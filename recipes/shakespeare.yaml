# A small GPT that writes, character by character, like the text that it is given:
#   train +experiment=shakespeare data.path=tinyshakespeare.txt
# The file is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
# `shakespeare_muon` gets to the same loss much sooner.
steps: 2000
batch_size: 12
eval_every: 500
log_every: 100

data:
  type: text
  context: 64
  valid: 0.1  # the last tenth

model:
  type: gpt  # by default 4 layers, 4 heads and a width of 128

schedule:
  type: wsd
  warmup: 100
  decay_fraction: 0.5

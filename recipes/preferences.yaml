# Teach a fine-tuned chat model which of two answers is better, by DPO:
#   train +experiment=preferences data.path=pairs.jsonl model.init_from=runs/sft
# The model, its adapters, its tokenizer and its template come from that run.
epochs: 1  # more of them mostly learn the pairs by heart

task:
  type: preference
  beta: 0.1

data:
  type: chat
  valid: 0.1

schedule: linear

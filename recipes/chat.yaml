# Fine-tune a small chat model on conversations, with LoRA. Needs the extra `huggingface`:
#   train +experiment=chat data.path=chats.jsonl run_dir=runs/sft
epochs: 2

data:
  type: chat
  valid: 0.05

model:
  type: huggingface
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
    alpha: 32

schedule: linear

# Teach T5-small your own English to French, from the columns `en` and `fr`. Needs the extra `huggingface`:
#   train +experiment=translation data.path=en-fr.jsonl
data:
  prompt: "translate English to French: {en}"  # the prefix that T5 was taught this task by
  response: fr

model:
  type: huggingface
  name: google-t5/t5-small

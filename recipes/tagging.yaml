# Fine-tune DistilBERT to tag words. Needs the extra `huggingface`:
#   train +experiment=tagging data.path=train.conll data.valid=dev.conll
# Such files are those of WNUT 2017, at github.com/leondz/emerging_entities_17.
data:
  type: tagged

model:
  type: huggingface
  name: distilbert/distilbert-base-uncased

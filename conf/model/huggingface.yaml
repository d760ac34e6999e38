type: huggingface

type: gpt

"""Has a language model write.

`writer` turns prompts into tokens and tokens into answers, and `decoding` adds tokens to a batch
of prompts, through `caches` and `sampling`. `exact_match` scores answers.
"""

"""Has a language model write.

`writer` turns prompts into tokens and tokens into answers, and `decoding` adds tokens to a batch
of prompts, through `caches` and `sampling`. `seq2seq` has what an encoder-decoder does otherwise.
`scoring` scores answers, by `exact_match` and `overlap`.
"""

"""A corpus of documents, tokenized once into cached files and read back as packed windows.

Nothing here holds an array with an entry for each token, window or document of a large corpus.
"""

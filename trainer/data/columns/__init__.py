"""Kinds of value: each is fitted to the training split, saved as JSON, and encodes examples.

`base.py` has the three contracts: an `Encoder` for one column of a table, `Features` for all of an
example's inputs, and a `Label` for its target.
"""

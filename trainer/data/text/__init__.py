"""`data=text`: a `corpus` for a language model, or a table of `labelled` texts."""

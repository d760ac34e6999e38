"""The arithmetic of the built-in metrics, on float64 tensors. It knows no task and no config.

`classes`, `class_sets` and `numbers` are for classification, multilabel and regression, and
`masks`, `entities` and `correlation` for segmentation, tagging and similarity. The other modules
are what they share.
"""

"""The arithmetic of the built-in metrics, on float64 tensors. It knows no task and no config.

`classes`, `class_sets` and `numbers` are for classification, multilabel and regression. The
other modules are what they share.
"""

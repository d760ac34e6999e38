"""Training, evaluation and prediction. It knows no callback, strategy or format by name."""

"""Using a trained model: `opening.open_run` gives a `run.Run`, which scores, answers and writes."""

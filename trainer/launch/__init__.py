"""Getting a training run ready to start. `preparation.prepare_run` is the place to begin."""

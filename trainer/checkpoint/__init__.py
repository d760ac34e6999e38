"""Storing a run's state so that it cannot be lost. docs/formats.md has the format.

- `saver.Saver` saves, in the background if asked; `store.CheckpointStore` restores.
- `result` writes the final model, and reads the weights that eval, predict and export use.
- `reader.read_checkpoint` opens one checkpoint, and `format.weights_file` one file.
- `mirror` keeps and recovers a second copy; `checks` validates the settings before training.

Everything under `writer` and `mirror` works on bytes and imports no torch, so that a child
process which runs it is small and starts quickly.
"""

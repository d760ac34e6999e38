"""`trainer.fit`, `trainer.load` and `Run`: the command's own code, called from Python.

Predictions are made in the caller's process. All else runs in a fresh one, as a supervisor must be
able to fork, and takes over the signals and torch's settings.
"""

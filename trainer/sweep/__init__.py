"""`train -m`: many runs from one command.

A point of a sweep is an ordinary `train` command with a run directory of its own. Points come from
a grid, random draws or Optuna, and run in forks of this process or through a Hydra launcher.
"""

MAX_POINTS = 1000

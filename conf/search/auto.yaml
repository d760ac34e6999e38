# @package _global_
# Tune by successive halving, over the space that ships for the model.
hydra:
  mode: MULTIRUN
  sweeper:
    type: halving

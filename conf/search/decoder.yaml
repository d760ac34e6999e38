# @package _global_
# What to tune of model=decoder.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(1e-3,3e-2))
      optimizer.weight_decay: tag(log,interval(0.01,0.5))
      model.dropout: 0,0.1,0.2

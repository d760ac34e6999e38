# @package _global_
# What to tune of model=tagger.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(5e-4,2e-2))
      optimizer.weight_decay: tag(log,interval(1e-3,0.3))
      model.dropout: 0.1,0.3,0.5
      model.width: 48,96,192

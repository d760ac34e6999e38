# @package _global_
# What to tune of model=tabular.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(3e-3,4e-2))
      optimizer.weight_decay: tag(log,interval(0.03,1.0))
      model.dropout: 0,0.1,0.2,0.3
      model.width: 48,64,128
      model.frequencies: 0,8,16

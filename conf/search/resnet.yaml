# @package _global_
# What to tune of model=resnet.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(3e-4,1e-2))
      optimizer.weight_decay: tag(log,interval(1e-3,0.3))
      model.dropout: 0,0.1,0.3

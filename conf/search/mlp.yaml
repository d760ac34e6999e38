# @package _global_
# What to tune of model=mlp.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(3e-4,3e-2))
      optimizer.weight_decay: tag(log,interval(1e-4,0.3))
      model.dropout: 0,0.1,0.2,0.3
      model.hidden: choice([128],[256,128],[512,256,128])

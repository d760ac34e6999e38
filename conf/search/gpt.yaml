# @package _global_
# What to tune of model=gpt.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(3e-4,1e-2))
      optimizer.weight_decay: tag(log,interval(0.01,0.5))
      model.dropout: 0,0.1,0.2

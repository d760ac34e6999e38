# @package _global_
# What to tune of model=huggingface.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(1e-5,1e-3))
      optimizer.weight_decay: 0,0.01,0.1

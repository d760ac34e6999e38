# @package _global_
# What to tune of model=unet.
defaults: [auto]
hydra:
  sweeper:
    params:
      optimizer.lr: tag(log,interval(5e-4,1e-2))
      optimizer.weight_decay: tag(log,interval(1e-3,0.3))
      model.convolutions: 2,3

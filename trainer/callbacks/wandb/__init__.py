"""`callbacks.wandb`: the helper process that brings a Weights & Biases run up to date."""

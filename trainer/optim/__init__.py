"""Update rules and learning-rate schedules, as pure functions."""

from torch import nn

from trainer.optim.custom import CustomOptimizer
from trainer.optim.optimizer import Optimizer, RuleOptimizer
from trainer.schema.optimizer import CustomOptimizerSpec, OptimizerSpec

__all__ = ["Optimizer", "build_optimizer"]


def build_optimizer(spec: OptimizerSpec, model: nn.Module) -> Optimizer:
    """Make the optimizer that `spec` describes, for the model's trainable parameters."""
    shapes = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    if isinstance(spec, CustomOptimizerSpec):
        return CustomOptimizer(spec, shapes)
    return RuleOptimizer(spec, shapes)

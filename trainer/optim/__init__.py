"""Update rules and learning-rate schedules, as pure functions."""

from collections.abc import Callable
from typing import cast

from torch import nn

from trainer.errors import refuse
from trainer.optim.centralization import check_centralize
from trainer.optim.custom import CustomOptimizer
from trainer.optim.fused import FusedAdam
from trainer.optim.matrices import Matrices
from trainer.optim.muon import Muon, choose_matrices
from trainer.optim.optimizer import Optimizer, RuleOptimizer, trainable_shapes
from trainer.schema.optimizer import (
    AdamSpec,
    AdamWSpec,
    CustomOptimizerSpec,
    MuonSpec,
    OptimizerSpec,
)

__all__ = ["Optimizer", "build_optimizer"]


def build_optimizer(
    spec: OptimizerSpec,
    model: nn.Module,
    matrices: Callable[[], Matrices] | None = None,
    fused: bool = False,
) -> Optimizer:
    """Make the optimizer that `spec` describes, for the model's trainable parameters.

    Only Muon calls `matrices`, as finding them takes a forward pass. If `fused`, an eager update
    is one kernel, where torch has one for the rule.
    """
    shapes = trainable_shapes(model)
    if isinstance(spec, CustomOptimizerSpec):
        return CustomOptimizer(spec, shapes)
    check_centralize(spec.centralize, shapes)
    if isinstance(spec, MuonSpec):
        assert matrices is not None
        chosen = choose_matrices(spec, shapes, matrices())
        for name in chosen:
            layer = model.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, nn.Embedding) and layer.sparse:
                raise refuse(
                    "optimizer.groups", f"{name} is updated by rows, which muon cannot do."
                )
        return Muon(spec, shapes, chosen)
    is_adam = isinstance(spec, AdamSpec | AdamWSpec) and spec.bias_correction == "moments"
    if fused and is_adam and not spec.centralize:
        return FusedAdam(cast(AdamSpec | AdamWSpec, spec), shapes)
    return RuleOptimizer(spec, shapes)

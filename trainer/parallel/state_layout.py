"""The names, shapes and ties of a run's state, without its memory."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from trainer.engine.learner import Learner
from trainer.engine.lookups import sparse_tables
from trainer.engine.loss_scale import scaler_for
from trainer.layout.mesh import Mesh
from trainer.layout.placement import Layout, Placement
from trainer.optim.optimizer import Optimizer, trainable_shapes
from trainer.schema.run import RunSpec
from trainer.state import OPTIMIZER


def whole_state(spec: RunSpec, model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Build all that a checkpoint holds, on the meta device. Tied names have one tensor."""
    holder = holder_of(model, lambda name: (1,))
    optimizer = optimizer.over(trainable_shapes(holder))
    learner = Learner(holder, optimizer, torch.device("cpu"), scaler_for(spec), spec.ema)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    distinct: dict[int, Tensor] = {}
    return {
        name: distinct.setdefault(
            tensor.data_ptr(),
            tensor.new_empty(shapes.get(plain_name(name) or "", ()), device="meta"),
        )
        for name, tensor in learner.stored_tensors().items()
    }


def layout_of(
    mesh: Mesh, placements: Mapping[str, Placement], state: Mapping[str, Tensor]
) -> Layout:
    """Place a state's tensors as the model's `placements` say. The rest is whole on every rank."""
    return Layout(
        mesh,
        {
            name: placements.get(plain_name(name) or "") or Placement(tuple(tensor.shape))
            for name, tensor in state.items()
        },
    )


def plain_name(name: str) -> str | None:
    """The model's tensor that a tensor of the state is laid out as. None for the guard's."""
    if name.startswith("guard/"):
        return None
    return name.split("/", 2 if name.startswith(OPTIMIZER) else 1)[-1]


def _empty_table() -> nn.Module:
    return nn.Embedding(0, 0, sparse=True, _weight=torch.empty(0, 0))


def holder_of(model: nn.Module, shape: Callable[[str], tuple[int, ...]]) -> nn.Module:
    """Build a module of zeros with the model's names, order, ties and frozen parameters."""
    holder, made, tables = nn.Module(), dict[Tensor, Tensor](), sparse_tables(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        *path, last = name.split(".")
        owner = holder
        for depth, step in enumerate(path, start=1):
            if step not in owner._modules:
                is_table = ".".join([*path[:depth], "weight"]) in tables
                owner._modules[step] = _empty_table() if is_table else nn.Module()
            owner = owner._modules[step] or owner
        if tensor not in made:
            made[tensor] = torch.zeros(shape(name), dtype=tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                made[tensor] = nn.Parameter(made[tensor], tensor.requires_grad)
        if isinstance(own := made[tensor], nn.Parameter):
            owner.register_parameter(last, own)
        else:
            owner.register_buffer(last, own)
    return holder

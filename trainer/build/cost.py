"""What a model costs to run, from one forward pass on the CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data import Split
from trainer.errors import InputError, refuse

_EXAMPLES = 2
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass
class Cost:
    """Of one example. torch's FLOP counter would be exact, but takes a second to import."""

    flops: float = 0
    """Of the forward and the backward pass."""
    activations: float = 0
    layers: int = 0
    """Calls of modules that have no children."""


def measure(model: nn.Module, split: Split, outputs: int) -> Cost:
    """Also refuses a model that cannot take the data, or gives outputs of the wrong width."""
    cost = Cost()
    inputs = torch.tensor(split.inputs[:_EXAMPLES], device=next(model.parameters()).device)

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or not output.ndim:
            return
        cost.layers += 1
        cost.activations += output.numel() / len(inputs)
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim > 1 and not isinstance(layer, nn.Embedding):
            width = output.shape[1 if isinstance(layer, _CONVOLUTIONS) else -1]
            cost.flops += 6 * weight.numel() * output.numel() / width / len(inputs)

    leaves = [layer for layer in model.modules() if not any(layer.children())]
    hooks = [layer.register_forward_hook(count) for layer in leaves]
    try:
        with torch.no_grad():
            result = model.eval()(inputs)
    except InputError:
        raise
    except Exception as error:
        shape = list(inputs.shape[1:])
        raise refuse("model", f"It fails on examples of shape {shape}: {error}") from None
    finally:
        model.train()
        for hook in hooks:
            hook.remove()
    if not isinstance(result, Tensor) or result.ndim < 2 or result.shape[-1] != outputs:
        found = list(result.shape[1:]) if isinstance(result, Tensor) else type(result).__name__
        raise refuse("model", f"The task needs {outputs:,} outputs an example; it gives {found}.")
    return cost

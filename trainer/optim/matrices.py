"""Finds a model's hidden matrices by watching a forward pass, so that names and types do not count.

A matrix is a parameter that values are multiplied or convolved with. It is a head if its product
reaches the model's output with no other product in between, and otherwise it is hidden.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trainer.runtime.calling import Outputs, tensors_in

_CONVOLUTIONS = {f"conv{kind}{sides}d" for kind in ("", "_transpose") for sides in "123"}
_AFTER_THE_INPUT = {"linear", "addmm", "baddbmm", *_CONVOLUTIONS}
"""Products whose first argument is never the matrix."""
_PRODUCTS = _AFTER_THE_INPUT | set(
    """matmul rmatmul mm bmm einsum tensordot bilinear grouped_mm multi_head_attention_forward
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""".split()  # noqa: SIM905
)
_CONVOLVING = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NONE: frozenset[str] = frozenset()


class Matrix(NamedTuple):
    """How a parameter is read as a matrix, or as a stack of several."""

    rows: int
    columns: int


@dataclass(frozen=True)
class Matrices:
    """What a pass showed of a model's parameters."""

    shapes: dict[str, Matrix]
    """Of each that has two or more dimensions. A convolution has a row for each filter."""
    hidden: frozenset[str]


def find_matrices(model: nn.Module, forward_pass: Callable[[], object]) -> Matrices:
    """Run `forward_pass`, which calls the model, and tell the roles of its parameters."""
    outputs: list[Outputs] = []
    hook = model.register_forward_hook(lambda _, __, output: outputs.append(output))
    with hook, _Watcher(model) as watcher:
        forward_pass()
    heads = _NONE.union(*map(watcher.last_layers, tensors_in(outputs)))
    multiplied, filters = watcher.multiplied, watcher.filters
    # A pass may leave a layer out, such as an expert that no token was sent to.
    for name, layer in model.named_modules():
        if isinstance(layer, (nn.Linear, *_CONVOLVING)):
            multiplied.add(f"{name}.weight")
        if isinstance(layer, _CONVOLVING):
            filters.add(f"{name}.weight")
    shapes = {
        name: Matrix(len(p), math.prod(p.shape[1:])) if name in filters else Matrix(*p.shape[-2:])
        for name, p in model.named_parameters()
        if p.ndim > 1
    }
    hidden = (name for name in multiplied - heads if name in shapes and min(shapes[name]) > 1)
    return Matrices(shapes, frozenset(hidden))


class _Watcher(TorchFunctionMode):
    """Follows weights into products, and the products' results onwards."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.multiplied: set[str] = set()
        self.filters: set[str] = set()
        self.weights: Any = WeakIdKeyDictionary()
        """For a tensor made of parameters alone, such as a cast or a transpose, their names."""
        self.weights.update({p: frozenset([name]) for name, p in model.named_parameters()})
        self._last: Any = WeakIdKeyDictionary()

    def last_layers(self, tensor: Tensor) -> frozenset[str]:
        """The matrices of the last products that `tensor` comes from."""
        names: frozenset[str] = self._last.get(_owner(tensor), _NONE)
        return names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name, inputs = getattr(func, "__name__", "").strip("_"), tensors_in((args, kwargs))
        if name.startswith("new_") or name.endswith("_like"):  # these take no values
            return result
        outputs = inputs[:1] if name == "setitem" else tensors_in(result)
        if inputs and all(tensor in self.weights for tensor in inputs):
            made_of = _NONE.union(*(self.weights[tensor] for tensor in inputs))
            self.weights.update({t: made_of for t in outputs if t not in self.weights})
            return result
        if name in _PRODUCTS:
            operands = inputs[1:] if name in _AFTER_THE_INPUT else inputs
            last = _NONE.union(*(self.weights.get(tensor, _NONE) for tensor in operands))
            self.multiplied |= last
            self.filters |= last if name in _CONVOLUTIONS else _NONE
        else:
            last = _NONE.union(*map(self.last_layers, inputs))
        for tensor in outputs:
            self._last[_owner(tensor)] = self.last_layers(tensor) | last
        return result


def _owner(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one views, or itself. A write to a view is one to its owner."""
    return tensor if tensor._base is None else tensor._base

"""Calling a model whose inputs and outputs may be one tensor or several."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from trainer.torch_internals import tree_leaves, tree_map_only

Inputs = Tensor | tuple[Tensor, ...] | Mapping[str, Tensor]
"""A model's arguments: one, several by position, or several by name."""
Outputs = Any
"""What a model returns: a tensor, or a mapping or tuple of tensors."""
Forward = Callable[..., Outputs]
"""A model, or a function that is called as the model is."""
Shapes = tuple[tuple[int, ...], ...]

_Tree = TypeVar("_Tree")


def arguments_of(inputs: Inputs) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    """Split `inputs` into positional and keyword arguments."""
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def inputs_of(args: tuple[Tensor, ...], kwargs: Mapping[str, Tensor]) -> Inputs:
    """Join positional or keyword arguments into `Inputs`: the inverse of `arguments_of`."""
    return dict(kwargs) or (args[0] if len(args) == 1 else args)


def call(model: Forward, inputs: Inputs) -> Outputs:
    """Call `model` with `inputs` as its arguments."""
    if isinstance(inputs, Tensor):
        return model(inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)


def map_tensors(function: Callable[[Tensor], Tensor], tree: _Tree) -> _Tree:
    """Return `tree` with `function` applied to each of its tensors."""
    # A step pays for walking a tree, and most are one tensor.
    mapped: Any = (
        function(tree) if isinstance(tree, Tensor) else tree_map_only(Tensor, function, tree)
    )
    return mapped  # type: ignore[no-any-return]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def shapes_in(tree: Any) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(tree))

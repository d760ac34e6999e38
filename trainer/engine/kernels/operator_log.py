"""Identifies a step for the cache without tracing it, which takes seconds in imports alone.

The step is run once, eagerly, while each operator is noted with its arguments and where they came
from. That is all that a trace would hold, so it makes no difference whose code the model is.
"""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def record_operators(function: Callable[..., object], tensors: Sequence[Tensor]) -> str | None:
    """A digest of what `function(*tensors)` does. None if that may depend on their values."""
    try:
        with _OperatorLog(tensors) as operator_log:
            function(*tensors)
    except Exception:
        return None  # a trace, which reads no values, has the last word
    return operator_log.digest.hexdigest() if operator_log.complete else None


class _OperatorLog(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.digest = hashlib.sha256()
        self.complete = True
        self._serial = count()
        self._known: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._note([self._introduce(tensor) for tensor in inputs])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import it

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
            # Indexing has the second tag for the sake of masks alone.
            indices = tree_leaves(args[1]) if func is torch.ops.aten.index.Tensor else None
            if indices is None or any(i is not None and i.element_size() == 1 for i in indices):
                self.complete = False
        self._note(func, tree_map_only(Tensor, self._name, (args, kwargs)))
        result = func(*args, **(kwargs or {}))
        self._note(tree_map_only(Tensor, self._introduce, result))
        return result

    def _note(self, *facts: object) -> None:
        self.digest.update(repr(facts).encode())

    def _introduce(self, tensor: Tensor) -> object:
        self._known[id(tensor)] = weakref.ref(tensor), next(self._serial)
        return tensor.dtype, tensor.shape, tensor.stride()

    def _name(self, tensor: Tensor) -> object:
        known, serial = self._known.get(id(tensor), (None, None))
        if known and known() is tensor:
            return "tensor", serial
        # It is no operand, so its values are part of the graph.
        values = tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
        return self._introduce(tensor), hashlib.sha256(values.data).hexdigest()

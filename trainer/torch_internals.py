"""The private names of torch that are used outside the native back end.

A new version of torch that moves one fails here, on import. The distributed backends also have
private methods and options, which only `distributed/torch_group.py` touches.
"""

from typing import Any

import torch
from torch._C._distributed_c10d import (  # type: ignore[attr-defined]
    FileStore,
    HashStore,
    PrefixStore,
    ProcessGroup,
    Store,
    Work,
    _create_work_from_future,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "FileStore",
    "HashStore",
    "PrefixStore",
    "ProcessGroup",
    "Store",
    "TorchDispatchMode",
    "Work",
    "is_in_torch_dispatch_mode",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

EXTENSION_FILE = torch._C.__file__
"""The shared library through which torch's own OpenMP can be reached."""
ONNX_REGISTRY_LOGGER = "torch.onnx._internal.exporter._registration"

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
fused_adam, fused_adamw = torch._fused_adam_, torch._fused_adamw_
grouped_mm = torch._grouped_mm
no_dispatch_modes = torch._C._DisableTorchDispatch
no_function_modes = torch._C.DisableTorchFunction
work_from_future = _create_work_from_future


def is_in_transform() -> bool:
    """Whether one of `torch.func`'s transforms, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def current_checkpoint() -> object:
    """What tells the innermost `torch.utils.checkpoint` that is under way from others, or None."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


def skip_capture_check(optimizer: torch.optim.Optimizer) -> None:
    """Keep a step from asking whether a CUDA graph is being captured, which would start CUDA."""
    vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None


def kernel_of(operator: Any) -> Any:
    """The function behind an overload of an operator, which spares a call in Python."""
    return operator._op


def schema_of(operator: Any) -> Any:
    return operator._schema


def onednn_linear(*arguments: object) -> Any:
    """Call oneDNN's dense layer. Not every build has it."""
    return torch.ops.mkldnn._linear_pointwise(*arguments)


def import_dynamo() -> None:
    """Import what recomputing a pass would, so that each forked worker need not take seconds."""
    import torch._dynamo  # noqa: F401

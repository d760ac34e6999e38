"""Telling when a step may work with plain numbers, which spares it many small operators."""

from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_readable(tensor: Tensor) -> bool:
    """Its values are at hand, with no wait for a GPU, and no trace would take them as constant."""
    return type(tensor) is Tensor and tensor.is_cpu and not is_in_torch_dispatch_mode()

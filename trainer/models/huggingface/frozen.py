"""Holds a pretrained model's frozen matrices in the 16-bit type that its files have.

A layer widens its weight as it uses it. That loses nothing, so the model computes the same bits
as one that is held in `float32`.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt_neox"),
    *("bert", "distilbert", "roberta"),
)
"""Tested to give the same bits. Others may read a layer's weight, or its type, from outside it."""
_DTYPES = {"BF16": "bfloat16", "F16": "float16"}


def stored_dtype(folder: Path) -> str | None:
    """The 16-bit type that every matrix in the files has, if any. A config's `dtype` may be off."""
    found = set()
    for path in folder.glob("*model*.safetensors"):
        with safe_open(path, "numpy") as file:
            slices = map(file.get_slice, file.keys())
            found |= {part.get_dtype() for part in slices if len(part.get_shape()) == 2}
    floats = {dtype for dtype in found if dtype.startswith(("F", "BF"))}
    return _DTYPES.get(floats.pop()) if len(floats) == 1 else None


def narrow_frozen(model: Any, dtype: torch.dtype, freeze: Sequence[str]) -> None:
    """Convert the weights of frozen dense layers and embeddings that will come from the files."""
    pretrained = {*model.base_model.modules(), model.get_output_embeddings()}
    users: dict[Tensor, list[tuple[str, nn.Module]]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        users.setdefault(parameter, []).append((name, model.get_submodule(name.rpartition(".")[0])))
    for parameter, layers in users.items():
        named = any(fnmatchcase(name, pattern) for name, _ in layers for pattern in freeze)
        seeded = any(".pooler." in name or ".lora_" in name for name, _ in layers)
        plain = all(type(layer) in _WIDENING and layer in pretrained for _, layer in layers)
        if (named or not parameter.requires_grad) and parameter.ndim == 2 and plain and not seeded:
            parameter.data = parameter.data.to(dtype)
            for _, layer in layers:
                layer.__class__ = _WIDENING[type(layer)]


class WideningLinear(nn.Linear):
    """A dense layer with a frozen 16-bit weight, which computes as if that were `float32`."""

    def forward(self, input: Tensor) -> Tensor:
        weight, device = self.weight, input.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return functional.linear(input, weight, self.bias)
        wide = weight.float()
        if not input.requires_grad:
            return functional.linear(input, wide, self.bias)
        # The backward pass widens it again, or every layer's wide copy would be held until then.
        wide_id = id(wide)

        def pack(saved: Tensor) -> Any:
            is_wide = wide_id in (id(saved), id(saved._base))
            return (saved.shape, saved.stride()) if is_wide else saved.detach()

        def unpack(packed: Any) -> Tensor:
            return packed if isinstance(packed, Tensor) else weight.float().as_strided(*packed)

        with saved_tensors_hooks(pack, unpack):
            return functional.linear(input, wide, self.bias)


class WideningEmbedding(nn.Embedding):
    """An embedding with a frozen 16-bit table, which gives `float32` rows."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


_WIDENING: dict[type, type[nn.Module]] = {
    nn.Linear: WideningLinear,
    nn.Embedding: WideningEmbedding,
}

"""Fits the weights of one run of a pretrained model to another that has other adapters."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from trainer.schema.model.huggingface import LoraSpec

_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"


def same_adapters(one: LoraSpec | None, other: LoraSpec | None) -> bool:
    """Whether the adapters of `one` compute the same under `other`."""
    if one is None or other is None:
        return one is other
    return (one.rank, one.alpha, {*one.targets}) == (other.rank, other.alpha, {*other.targets})


def handed_over(
    tensors: Mapping[str, Tensor],
    lora: LoraSpec | None,
    model: nn.Module,
    initial_value: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """Merge the adapters of `lora` into their layers, and add the fresh ones of `model`."""
    plain = {n.replace(_BASE, "."): t for n, t in tensors.items() if not n.endswith((_DOWN, _UP))}
    for layer in (name.removesuffix(_UP) for name in tensors if name.endswith(_UP)):
        assert lora is not None
        change = tensors[layer + _UP].flatten(1) @ tensors[layer + _DOWN].flatten(1)
        found = model.get_submodule(layer)
        # GPT-2's dense layers hold their weights transposed.
        if type(getattr(found, "base_layer", found)).__name__ == "Conv1D":
            change = change.T
        weight = plain[f"{layer}.weight"]
        plain[f"{layer}.weight"] = weight + change.reshape(weight.shape) * (lora.alpha / lora.rank)
    own = model.state_dict(keep_vars=True)
    names = {name.replace(_BASE, "."): name for name in own}
    fresh = {n: initial_value(t).detach() for n, t in own.items() if n.endswith((_DOWN, _UP))}
    return {names.get(name, name): tensor for name, tensor in plain.items()} | fresh

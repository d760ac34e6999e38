"""A run's tensors under transformers' names: its base, its adapters, and the two merged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import refuse
from trainer.export.huggingface.network import KEY
from trainer.models.huggingface.head import head_modules
from trainer.schema.model.huggingface import LoraSpec
from trainer.signature import Target
from trainer.wording import excerpt, first_few

_FINAL_NORMS = ("ln_f", "final_layer_norm", "final_layernorm", "norm")


@dataclass
class Weights:
    """The tensors of a network, and the low-rank additions to some of its layers."""

    network: Any
    base: dict[str, Tensor]
    """By the names of the network's `state_dict`."""
    adapters: dict[str, tuple[Tensor, Tensor]]
    """By layer, the matrices A and B."""
    scale: float

    @classmethod
    def select(
        cls, stored: Mapping[str, Tensor], network: Any, lora: LoraSpec | None, subject: str
    ) -> "Weights":
        """Take what the network computes with. A run may store more, such as a reference model."""
        layers = (name for name, _ in network.named_modules() if lora)
        pairs = {
            n: [stored.get(f"{n}.lora_{side}.default.weight") for side in "AB"] for n in layers
        }
        adapters = {n: (a, b) for n, (a, b) in pairs.items() if a is not None and b is not None}
        wanted, found = network.state_dict(keep_vars=True), {}
        for name, tensor in wanted.items():
            layer, _, part = name.rpartition(".")
            value = stored.get(f"{layer}.base_layer.{part}" if layer in adapters else name)
            if value is not None and value.shape == tensor.shape:
                found[id(tensor)] = value  # one name of a tied tensor is enough
        lacking = [name for name, tensor in wanted.items() if id(tensor) not in found]
        if lacking or (lora and not adapters):
            names = first_few(lacking or ["the adapters"], 3, excerpt)
            raise refuse(subject, f"Its weights do not fit the model's config: it lacks {names}.")
        base = {name: found[id(tensor)] for name, tensor in wanted.items()}
        return cls(network, base, adapters, lora.alpha / lora.rank if lora else 0.0)

    def merge(self, layers: Iterable[str]) -> None:
        """Add these layers' adapters to their weights, in float32: 16 bits would lose them."""
        from transformers.pytorch_utils import Conv1D

        for layer in list(layers):
            a, b = self.adapters.pop(layer)
            change = self.scale * (b.float().flatten(1) @ a.float().flatten(1))
            if isinstance(self.network.get_submodule(layer), Conv1D):
                change = change.T
            weight = self.base[f"{layer}.weight"]
            self.base[f"{layer}.weight"] = weight.float() + change.reshape(weight.shape)

    def unscale(self, target: Target) -> list[str]:
        """Make a regression head answer in the label's units. Returns the modules that changed."""
        modules, head = dict(self.network.named_modules()), head_modules(self.network)
        *_, last = (
            name
            for name, module in modules.items()
            if module in head and isinstance(module, nn.Linear | nn.Conv2d)
        )
        weight = self.base[f"{last}.weight"].double() * target.scale
        self.base[f"{last}.weight"] = weight.float()
        if (bias := self.base.get(f"{last}.bias")) is not None:
            self.base[f"{last}.bias"] = (bias.double() * target.scale + target.mean).float()
            return [last]
        if not target.mean:
            return [last]
        # A decoder's head has no bias, but the norm that feeds it may have one.
        for norm in (f"{self.network.base_model_prefix}.{name}" for name in _FINAL_NORMS):
            if f"{norm}.bias" in self.base and weight.any():
                shift = torch.linalg.pinv(weight).sum(dim=1) * target.mean
                self.base[f"{norm}.bias"] = (self.base[f"{norm}.bias"].double() + shift).float()
                return [last, norm]
        raise refuse(
            KEY,
            f"A {self.network.config.model_type} head has no bias to hold the label's mean, so "
            "transformers could not give the run's answers. With export.standardized=true, an "
            "output y stands for y * config.label_scale + config.label_mean.",
        )

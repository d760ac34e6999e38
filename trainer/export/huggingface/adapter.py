"""Writes a LoRA run as a folder for peft."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from trainer.export.huggingface.network import as_stored, save_network
from trainer.export.huggingface.weights import Weights
from trainer.models.huggingface.head import head_names
from trainer.models.huggingface.weights import local_weights
from trainer.rundir.files import write_json
from trainer.schema.model.huggingface import HuggingFaceSpec

BASE = "base"
"""The folder with the config of the model under the adapter, and if need be with its weights."""
_PREFIX = "base_model.model."


def whole_modules(weights: Weights, changed: Collection[str]) -> list[str]:
    """The modules that the adapter must hold whole, as the base model's files may not have them.

    They are a classifier's head and pooler, batch statistics, and the `changed` ones.
    """
    network = weights.network
    names = {*head_names(network), *changed} | {
        name
        for name, module in network.named_modules()
        if getattr(module, "running_mean", None) is not None
        or (name.endswith(".pooler") and module.state_dict())
    }
    return sorted(name for name in names if not _within(name.rpartition(".")[0], names))


def _within(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def write_adapter(
    folder: Path,
    destination: Path,
    weights: Weights,
    spec: HuggingFaceSpec,
    whole: list[str],
    dtype: torch.dtype,
) -> str | None:
    """Write the adapter. Returns the name of its base, or None if that had to be written too."""
    network = weights.network
    weights.merge(layer for layer in weights.adapters if _within(layer, whole))
    tensors = {name: tensor for name, tensor in weights.base.items() if _within(name, whole)}
    frozen = {name: tensor for name, tensor in weights.base.items() if name not in tensors}
    for layer, (a, b) in weights.adapters.items():
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    stored = {_PREFIX + name: as_stored(t, dtype).clone() for name, t in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", {"format": "pt"})

    if name := _name_if_unchanged(str(spec.name), network, frozen):
        network.config.save_pretrained(folder / BASE)
    else:
        save_network(network, weights.base, folder / BASE, dtype)
    config = _config(weights, spec, whole)
    config["base_model_name_or_path"] = name or str(destination.resolve() / BASE)
    write_json(folder / "adapter_config.json", config)
    return name


def _name_if_unchanged(name: str, network: Any, frozen: dict[str, Tensor]) -> str | None:
    """The pretrained model's name or full path, if its files are here and hold these tensors."""
    theirs = local_weights(name, type(network), network.config)
    if not (theirs and all(torch.equal(theirs[n].float(), t.float()) for n, t in frozen.items())):
        return None
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def _config(weights: Weights, spec: HuggingFaceSpec, whole: list[str]) -> dict[str, Any]:
    """peft's config, with only the entries that all its versions know."""
    from transformers.pytorch_utils import Conv1D

    network, lora, layers = weights.network, spec.lora, sorted(weights.adapters)
    assert lora is not None
    # Servers such as vLLM want the last parts of names, which may match too many layers.
    endings = {layer.rpartition(".")[2] for layer in layers}
    matched = [n for n, _ in network.named_modules() if n.rpartition(".")[2] in endings]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if network.can_generate() else "SEQ_CLS",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted(endings) if sorted(matched) == layers else layers,
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(isinstance(network.get_submodule(n), Conv1D) for n in layers),
        "bias": "none",
        "inference_mode": True,
    }
    if type(network).__name__.endswith("ForTokenClassification"):
        config["task_type"] = "TOKEN_CLS"
    if network.can_generate() and network.config.is_encoder_decoder:
        config["task_type"] = "SEQ_2_SEQ_LM"
    if network.main_input_name == "pixel_values":  # peft has no task for pictures
        network_class = {"base_model_class": type(network).__name__}
        config["task_type"] = None
        config["auto_mapping"] = network_class | {"parent_library": "transformers"}
    return config

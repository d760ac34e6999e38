"""A run's model as the network that transformers has for it, with no weights of its own."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.data import Preprocessing
from trainer.errors import refuse
from trainer.export.huggingface.seq2seq import for_seq2seq
from trainer.generation.prompts import Prompter
from trainer.hub import TIMM
from trainer.models import module_of
from trainer.models.huggingface.architecture import construct
from trainer.schema.model import ModelSpec

KEY = "export.format"
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
    "tagging": None,
}
_SHARD_SIZE = "5GB"


def is_language_model(fitted: Preprocessing) -> bool:
    return bool((target := fitted.info.target) and target.vocabulary)


def saved_config(spec: ModelSpec, fitted: Preprocessing) -> dict[str, Any]:
    """The transformers config of the model as it was trained, with the names of its outputs."""
    own = getattr(module_of(spec), "transformers_config", None)
    saved = own(spec, fitted.signature, fitted.blueprint) if own else fitted.blueprint["config"]
    config: dict[str, Any] = copy.deepcopy(saved)
    if is_language_model(fitted) or fitted.label_kind == "similarity":
        return config
    if (kind := fitted.label_kind) not in PROBLEM_TYPES:
        raise refuse(KEY, "transformers has no head for this task. Write a .onnx or .pt2 file.")
    outputs, column = fitted.signature.outputs, getattr(fitted.label, "column", None) or "label"
    numbered = [column] if outputs == 1 else [f"{column}_{at}" for at in range(outputs)]
    levels = [f"quantile_{level}" for level, _ in getattr(fitted.label, "quantiles", ())]
    names = fitted.classes or (levels if len(levels) == outputs else numbered)
    if config["model_type"] == TIMM:
        return config | {"label_names": list(names), "problem_type": PROBLEM_TYPES[kind]}
    return config | {
        "id2label": {str(at): name for at, name in enumerate(names)},
        "label2id": {name: at for at, name in enumerate(names)},
        "problem_type": PROBLEM_TYPES[kind],
    }


def empty_network(config: dict[str, Any], fitted: Preprocessing) -> Any:
    """Build the network on the meta device, so that one of any size costs nothing."""
    with torch.device("meta"):
        network = construct(fitted.signature, config)
    if hasattr(text := network.config.get_text_config(), "use_cache"):
        text.use_cache = True
    return network


def for_generation(network: Any, fitted: Preprocessing, vocabulary: int) -> Any:
    """Build a language model again with so many tokens, to start and end texts as the run does."""
    from transformers import GenerationConfig

    if fitted.label_kind == "seq2seq":
        return for_seq2seq(network, fitted)
    prompter, config = Prompter(fitted), copy.deepcopy(network.config)
    tokenizer, text, ends = prompter.tokenizer, config.get_text_config(), prompter.ends
    start = getattr(text, "bos_token_id", None) if tokenizer.start is None else tokenizer.start
    tokens = {
        "bos_token_id": start if start in range(tokenizer.size) else None,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }
    text.update(tokens | {"vocab_size": vocabulary})
    # Otherwise it stays, as some models count places from it.
    if getattr(text, "pad_token_id", None) not in (None, *range(vocabulary)):
        text.pad_token_id = None
    network = empty_network(json.loads(config.to_json_string(use_diff=False)), fitted)
    # The pretrained model's own settings, such as a repetition penalty, would change the answers.
    network.generation_config = GenerationConfig(
        **tokens,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=tokenizer.padding,
        suppress_tokens=[*prompter.banned, *range(tokenizer.size, vocabulary)] or None,
    )
    return network


def save_network(
    network: Any, tensors: Mapping[str, Tensor], folder: Path, dtype: torch.dtype
) -> None:
    """Write the config and the weights. A tensor is cut to the network's size of vocabulary."""
    own = network.state_dict(keep_vars=True)
    converted: dict[int, Tensor] = {}  # tied names must keep sharing one tensor
    for name, wanted in own.items():
        if id(wanted) not in converted:
            converted[id(wanted)] = as_stored(tensors[name][*map(slice, wanted.shape)], dtype)
    # Under timm's own names, both libraries load the folder.
    prefix = f"{network.base_model_prefix}." if network.config.model_type == TIMM else ""
    named = {name.removeprefix(prefix): converted[id(wanted)] for name, wanted in own.items()}
    network.to(dtype).save_pretrained(folder, state_dict=named, max_shard_size=_SHARD_SIZE)


def as_stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a tensor of floats to `export.dtype`, and refuse one that would overflow."""
    if not tensor.is_floating_point():
        return tensor.contiguous()
    stored = tensor.to(dtype).contiguous()
    if dtype is torch.float16 and not stored.isfinite().all():
        raise refuse("export.dtype", "A weight is too large for float16. Use bfloat16.")
    return stored

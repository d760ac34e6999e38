"""What a fine-tune on answers takes over from the adapters of the run that it starts from."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from trainer.models.huggingface.handover import handed_over, same_adapters
from trainer.rundir.paths import run_of_weights
from trainer.schema.model.huggingface import HuggingFaceSpec, LoraSpec
from trainer.schema.run import RunSpec

Conversion = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


def conversion_for(
    spec: RunSpec, model: nn.Module, initial_value: Callable[[Tensor], Tensor]
) -> Conversion:
    """What makes the source's tensors those of `model`, which then computes what the source did."""
    if (adapters := _adapters(spec)) is None or same_adapters(*adapters):
        return dict
    return partial(handed_over, lora=adapters[0], model=model, initial_value=initial_value)


def kept_frozen_type(spec: RunSpec, earlier: dict[str, Any]) -> dict[str, Any]:
    """The blueprint's entry for frozen weights that come unchanged from the source."""
    adapters = _adapters(spec)
    if adapters and adapters[0] and same_adapters(*adapters) and "frozen_dtype" in earlier:
        return {"frozen_dtype": earlier["frozen_dtype"]}
    return {}


def _adapters(spec: RunSpec) -> tuple[LoraSpec | None, LoraSpec | None] | None:
    """Those of the source and of the new run, if both are pretrained models."""
    model = spec.model
    answers = spec.data.type == "chat" or spec.task.type == "seq2seq"
    if not answers or not isinstance(model, HuggingFaceSpec) or not model.init_from:
        return None
    if (run := run_of_weights(Path(model.init_from.path))) is None:
        return None
    theirs = yaml.safe_load(run.config.read_bytes())["model"]  # composing has checked it
    if theirs["type"] != model.type:
        return None
    return LoraSpec(**theirs["lora"]) if theirs.get("lora") else None, model.lora

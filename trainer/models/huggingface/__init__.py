"""Pretrained models of the transformers library.

The blueprint holds the model's config, so only a new run reads the Hub or the model's folder.
"""

from typing import Any

import torch
from torch import nn

from trainer.hub import reading
from trainer.models.huggingface.architecture import KEY, construct, describe
from trainer.models.huggingface.calling import make_plain
from trainer.models.huggingface.frozen import MODEL_TYPES, narrow_frozen, stored_dtype
from trainer.models.huggingface.lora import add_lora
from trainer.models.huggingface.weights import load_pretrained, weights_folder
from trainer.schema.model import HuggingFaceSpec
from trainer.signature import Advice, Signature

__all__ = ["advise", "build", "design", "load_pretrained"]


def design(spec: HuggingFaceSpec, signature: Signature) -> dict[str, Any]:
    """Make the blueprint: the model's config, its pixel scale and its frozen weights' type."""
    assert spec.name is not None  # the schema's cross-check requires it
    blueprint = describe(spec.name, signature)
    # Weights from `init_from` may need all 32 bits.
    narrows = (spec.lora or spec.freeze) and spec.init_from is None
    if narrows and blueprint["config"]["model_type"] in MODEL_TYPES:
        with reading(KEY, spec.name, "weights") as name:
            blueprint["frozen_dtype"] = stored_dtype(weights_folder(name))
    return blueprint


def build(spec: HuggingFaceSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    model = construct(signature, blueprint["config"])
    if spec.lora:
        add_lora(model, spec.lora, train_head=signature.task != "language_model")
    if dtype := blueprint.get("frozen_dtype"):
        narrow_frozen(model, getattr(torch, dtype), spec.freeze)
    return make_plain(model, signature, blueprint.get("pixels"))


def advise(spec: HuggingFaceSpec, signature: Signature) -> Advice:
    optimizer = {"lr": 5e-4 if spec.lora else 5e-5, "clip_norm": 1.0}
    return Advice({"batch_size": 16, "optimizer": optimizer}, patience=2)

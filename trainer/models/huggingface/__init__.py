"""Pretrained models of the transformers library.

The blueprint holds the model's config, so only a new run reads the Hub or the model's folder.
"""

from typing import Any

from torch import nn

from trainer.models.huggingface.architecture import construct, design
from trainer.models.huggingface.calling import make_plain
from trainer.models.huggingface.lora import add_lora
from trainer.models.huggingface.weights import load_pretrained
from trainer.schema.model import HuggingFaceSpec
from trainer.signature import Advice, Signature

__all__ = ["advise", "build", "design", "load_pretrained"]


def build(spec: HuggingFaceSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    model = construct(signature, blueprint["config"])
    if spec.lora:
        add_lora(model, spec.lora, train_head=signature.task != "language_model")
    return make_plain(model, signature, blueprint.get("pixels"))


def advise(spec: HuggingFaceSpec, signature: Signature) -> Advice:
    optimizer = {"lr": 5e-4 if spec.lora else 5e-5, "clip_norm": 1.0}
    return Advice({"batch_size": 16, "optimizer": optimizer}, patience=2)

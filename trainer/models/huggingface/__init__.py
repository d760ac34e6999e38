"""Pretrained models of the transformers library.

The blueprint holds the model's config, so only a new run reads the Hub or the model's folder. Its
entry `lean` stands for all that saves time or memory and changes bits: no random weights that the
files replace, fused layers, and the head in chunks. Runs that were stored without it keep theirs.
"""

from typing import Any

import torch
from torch import nn

from trainer.errors import refuse
from trainer.hub import TIMM
from trainer.models.dense import use_onednn
from trainer.models.huggingface.architecture import WRITING_TASKS, construct, describe
from trainer.models.huggingface.calling import make_plain
from trainer.models.huggingface.frozen import MODEL_TYPES, narrow_frozen
from trainer.models.huggingface.fused import fuse_layers
from trainer.models.huggingface.language_model import make_language_model
from trainer.models.huggingface.lora import add_lora, reset_adapters
from trainer.models.huggingface.pictures import (
    PICTURES,
    adapt_layers,
    advise_fine_tuning,
    design_pictures,
    new_outputs,
)
from trainer.models.huggingface.probe import probe
from trainer.models.huggingface.seq2seq import advise_seq2seq, design_seq2seq, make_seq2seq
from trainer.models.huggingface.storage import allocate, untouched_zeros
from trainer.models.huggingface.tagging import advise_tagging
from trainer.models.huggingface.text_encoder import ENCODER, describe_encoder, make_encoder
from trainer.models.huggingface.weights import has_local_weights, load_pretrained, stored_dtype
from trainer.schema.model import HuggingFaceSpec
from trainer.signature import Advice, ImageInputs, Signature, TokenInputs

__all__ = [
    "advise",
    "advise_design",
    "build",
    "can_pack",
    "design",
    "has_local_weights",
    "load_pretrained",
]

_BATCH_SIZE = 16
_TOKENS_PER_STEP = 4096
_TOKENS_PER_PASS = 1024
"""Enough for matrix products to run at full speed. Activations grow with it."""
_FEWEST_STEPS_PER_EPOCH = 32
_WARMUP_STEPS = 5
_LOG_STEPS = 10


def design(spec: HuggingFaceSpec, signature: Signature) -> dict[str, Any]:
    """Make the blueprint: the model's config, its pixel scale, and what it allows to save."""
    assert spec.name is not None  # the schema's cross-check requires it
    blueprint: dict[str, Any] = {**describe(spec.name, signature), "lean": True}
    if signature.task == "similarity":
        blueprint |= describe_encoder(spec.name)
    if signature.task == "seq2seq":
        return design_seq2seq(spec.name, blueprint)
    kind = blueprint["config"]["model_type"]
    narrows = kind in MODEL_TYPES
    if signature.task == "language_model":
        traits = probe(spec.name)
        narrows, blueprint["head"] = narrows or traits.narrows, traits.head
        if getattr(signature.inputs, "packed", False) and not traits.packs:
            reason = f"In a {kind} model, the conversations of a row would see each other."
            raise refuse("data.pack", f"{reason} Set data.pack=false.")
    if isinstance(signature.inputs, ImageInputs):
        blueprint |= design_pictures(spec, signature, signature.inputs, blueprint["config"])
    # Weights from `init_from` may need all 32 bits.
    if narrows and (spec.lora or spec.freeze) and spec.pretrained and spec.init_from is None:
        blueprint["frozen_dtype"] = stored_dtype(spec.name)
    return blueprint


def can_pack(spec: HuggingFaceSpec) -> bool:
    """Whether a conversation gets in a packed row what it gets alone."""
    return spec.name is not None and probe(spec.name).packs


def build(spec: HuggingFaceSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    lean, device = bool(blueprint.get("lean")), torch.get_default_device()
    # transformers cannot compute all the buffers of timm's models afterwards.
    unfilled = lean and spec.pretrained and blueprint["config"]["model_type"] != TIMM
    with torch.device("meta" if unfilled else device):
        model = construct(signature, blueprint["config"])
        if spec.lora:
            add_lora(model, spec.lora, train_head=signature.task not in WRITING_TASKS)
    if dtype := blueprint.get("frozen_dtype"):
        narrow_frozen(model, getattr(torch, dtype), spec.freeze, every_kind=lean)
    if unfilled and device.type != "meta":
        allocate(model, untouched_zeros)
        model.head_seed = torch.initial_seed()
        if spec.lora:
            reset_adapters(model)
    if lean:
        fuse_layers(model)
    if PICTURES in blueprint:
        adapt_layers(model, blueprint)
        model.zero_if_new = new_outputs(model)
    if signature.task == "language_model":
        return make_language_model(model, signature.outputs, blueprint.get("head"))
    if lean and signature.task != "seq2seq":
        use_onednn(model)
    if ENCODER in blueprint:
        return make_encoder(model, signature, blueprint[ENCODER])
    if signature.task == "seq2seq":
        return make_seq2seq(model, signature.outputs, blueprint["starts"])
    return make_plain(model, signature, blueprint)


def advise_design(
    spec: HuggingFaceSpec, signature: Signature, blueprint: dict[str, Any]
) -> Advice | None:
    if signature.task == "seq2seq":
        return advise_seq2seq(spec, signature, blueprint, advise(spec, signature))
    fine_tunes = PICTURES in blueprint and (spec.pretrained or spec.init_from)
    return advise_fine_tuning(spec, signature, blueprint) if fine_tunes else None


def advise(spec: HuggingFaceSpec, signature: Signature) -> Advice:
    lr = 5e-4 if spec.lora else 5e-5 if spec.pretrained or spec.init_from else 3e-4
    config: dict[str, Any] = {"batch_size": _BATCH_SIZE, "optimizer": {"lr": lr, "clip_norm": 1.0}}
    if signature.task == "tagging" and (spec.pretrained or spec.init_from):
        return advise_tagging(config, signature.examples)
    if signature.task == "language_model" and isinstance(inputs := signature.inputs, TokenInputs):
        batch_size = _BATCH_SIZE
        if inputs.packed:
            most = signature.examples // _FEWEST_STEPS_PER_EPOCH
            batch_size = max(1, min(_TOKENS_PER_STEP // inputs.length, most))
        config |= {"batch_size": batch_size, "schedule": {"warmup": _WARMUP_STEPS}}
        config["micro_batch_size"] = max(1, _TOKENS_PER_PASS // inputs.length)
        if signature.examples > _FEWEST_STEPS_PER_EPOCH * batch_size:
            config["log_every"] = _LOG_STEPS  # an epoch may take hours
    return Advice(config, patience=2)

"""`export.format`: a folder that transformers or peft loads alone, made from the run alone."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from torch import Tensor

from trainer import hub
from trainer.data import Preprocessing
from trainer.data.columns.image import ImagesFeatures
from trainer.data.columns.tokens import TextFeatures
from trainer.errors import Problems, RunError, refuse
from trainer.export.folder import creating_folder
from trainer.export.huggingface.adapter import BASE, whole_modules, write_adapter
from trainer.export.huggingface.network import (
    KEY,
    empty_network,
    for_generation,
    is_language_model,
    save_network,
    saved_config,
)
from trainer.export.huggingface.pictures import write_image_processor
from trainer.export.huggingface.sentence_modules import write_sentence_modules
from trainer.export.huggingface.seq2seq import write_seq2seq_tokenizer
from trainer.export.huggingface.tokenizer import (
    write_classifier_tokenizer,
    write_language_tokenizer,
)
from trainer.export.huggingface.weights import Weights
from trainer.extras import require
from trainer.generation.prompts import Prompter
from trainer.models import module_of
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.run import RunSpec


def check_folder_format(spec: RunSpec, problems: Problems) -> None:
    """Refuse a model that transformers or peft could not load."""
    model = spec.model
    with problems.collect():
        require(KEY, "huggingface", "transformers")
    if not (isinstance(model, HuggingFaceSpec) or hasattr(module_of(model), "transformers_config")):
        reason = f"It is for model=huggingface or model=decoder, and this model is {model.type}."
        problems.add(KEY, f"{reason} Write a .onnx, .pt2 or .safetensors file.")
    elif getattr(spec.data, "fold", None) == "all":
        problems.add(KEY, "data.fold=all gave a model for each fold, and a folder holds one.")
    elif spec.export.format == "adapter" and spec.data.type == "text_pairs":
        problems.add(KEY, "An adapter would lack the pooling. huggingface writes the whole model.")
    elif spec.export.format == "adapter" and not getattr(model, "lora", None):
        problems.add(KEY, "The run has no model.lora, so no adapter. Use huggingface.")


def write_folder(
    output: Path, spec: RunSpec, fitted: Preprocessing, stored: Mapping[str, Tensor]
) -> list[str]:
    """Write the folder of `export.format`, and return notes for the user."""
    from transformers.utils import logging

    hub.make_quiet()
    logging.disable_progress_bar()
    network, target = empty_network(saved_config(spec.model, fitted), fitted), fitted.info.target
    assert target is not None
    if spec.export.standardized and target.kind != "regression":
        raise refuse("export.standardized", "It is for regression. Leave it out.")
    subject = "run_dir" if spec.input is None else "input"
    weights = Weights.select(stored, network, getattr(spec.model, "lora", None), subject)
    changed = []
    if spec.export.standardized:
        network.config.update({"label_mean": target.mean, "label_scale": target.scale})
    elif target.kind == "regression":
        changed = weights.unscale(target)
    if fitted.decision:
        network.config.update({"decision": asdict(fitted.decision)})
    with creating_folder(output) as folder:
        notes = _write_inputs(folder, fitted, network)
        if target.kind == "similarity":
            notes += write_sentence_modules(folder, fitted, stored, network, spec.export.dtype)
        if len(target.quantiles) > 1:
            notes.append("the run sorts the quantiles of each example, and transformers does not.")
        if fitted.decision:
            notes.append(
                f"transformers applies no threshold. It is {fitted.decision.threshold:.6g}."
            )
        try:
            return notes + _write_model(folder, output, spec, fitted, weights, changed)
        except SafetensorError as error:
            raise RunError(f"{output} could not be written: {error}") from None


def _write_inputs(folder: Path, fitted: Preprocessing, network: Any) -> list[str]:
    """Write the tokenizer or the image processor."""
    if isinstance(features := fitted.features, ImagesFeatures):
        return write_image_processor(folder, features, network.config, fitted.blueprint)
    if fitted.label_kind == "seq2seq":
        return write_seq2seq_tokenizer(folder, fitted)
    if is_language_model(fitted):
        write_language_tokenizer(folder, Prompter(fitted))
    else:
        write_classifier_tokenizer(folder, cast(TextFeatures, fitted.features))
    return []


def _write_model(
    folder: Path,
    output: Path,
    spec: RunSpec,
    fitted: Preprocessing,
    weights: Weights,
    changed: list[str],
) -> list[str]:
    dtype, network = getattr(torch, spec.export.dtype), weights.network
    if spec.export.format == "huggingface":
        weights.merge(weights.adapters)
        if is_language_model(fitted):
            network = for_generation(network, fitted, fitted.signature.outputs)
        save_network(network, weights.base, folder, dtype)
        return []
    assert isinstance(spec.model, HuggingFaceSpec)
    if is_language_model(fitted):
        # The base keeps the rows that its tokenizer has no token for.
        size = network.config.get_text_config().vocab_size
        weights.network = for_generation(network, fitted, size)
        weights.network.generation_config.save_pretrained(folder)
    whole = [] if is_language_model(fitted) else whole_modules(weights, changed)
    if write_adapter(folder, output, weights, spec.model, whole, dtype):
        return []
    return [
        f"{spec.model.name} is not here with the weights under this adapter, so those are in "
        f"{output / BASE}. adapter_config.json names that folder by its full path."
    ]

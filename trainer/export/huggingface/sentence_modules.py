"""Writes the files with which sentence-transformers gives the vectors that a run does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor

from trainer.data import Preprocessing
from trainer.data.columns.text_pairs import TextPairsFeatures
from trainer.errors import refuse
from trainer.export.huggingface.network import KEY, as_stored
from trainer.models.huggingface.sentence_modules import DOCUMENT_PROMPTS, POOLING_FLAGS
from trainer.models.huggingface.text_encoder import AFTER_POOLING, ENCODER
from trainer.rundir.files import write_json


def write_sentence_modules(
    folder: Path, fitted: Preprocessing, stored: Mapping[str, Tensor], network: Any, dtype: str
) -> list[str]:
    """Write all but the transformer and its tokenizer, and return notes for the user."""
    features, encoder = cast(TextPairsFeatures, fitted.features), fitted.blueprint[ENCODER]
    kinds = ["Transformer", "Pooling", *(layer["kind"] for layer in encoder["layers"])]
    paths = ["", *(f"{at}_{kind}" for at, kind in enumerate(kinds) if at)]
    # The names of the library's earlier versions, which all later ones read too.
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(zip(paths, kinds, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    own = {"max_seq_length": features.context, "do_lower_case": False}
    write_json(folder / "sentence_bert_config.json", own)
    (folder / paths[1]).mkdir()
    pooling = _pooling(encoder["pooling"], network.config.hidden_size)
    write_json(folder / paths[1] / "config.json", pooling)
    for at, (layer, path) in enumerate(zip(encoder["layers"], paths[2:], strict=True)):
        if layer["kind"] == "Dense":
            _write_dense(folder / path, layer, f"{AFTER_POOLING}.{at}.", stored, dtype)
    first, second = features.prefixes
    others = {
        name: text for name, text in encoder["prompts"].items() if name not in DOCUMENT_PROMPTS
    }
    whole = {
        "prompts": others | {"query": first, "document": second},
        "default_prompt_name": "query" if first and first == second else None,
        "similarity_fn_name": "cosine",
        **({"truncate_dim": encoder["width"]} if encoder["width"] else {}),
    }
    write_json(folder / "config_sentence_transformers.json", whole)
    note = "the two texts have different prefixes. Call encode_query and encode_document."
    return [note] * (first != second)


def _pooling(modes: list[str], width: int) -> dict[str, Any]:
    if modes != [mode for mode in POOLING_FLAGS if mode in modes]:  # flags have no order
        return {"embedding_dimension": width, "pooling_mode": modes}
    flags = {flag: mode in modes for mode, flag in POOLING_FLAGS.items()}
    return {"word_embedding_dimension": width, **flags}


def _write_dense(
    folder: Path, layer: dict[str, Any], prefix: str, stored: Mapping[str, Tensor], dtype: str
) -> None:
    names = ["linear.weight", *["linear.bias"] * layer["bias"]]
    if lacking := [prefix + name for name in names if prefix + name not in stored]:
        raise refuse(KEY, f"The weights do not fit the model's config: they lack {lacking[0]}.")
    folder.mkdir()
    activation = getattr(torch.nn, layer["activation"])
    config = {name: layer[name] for name in ("in_features", "out_features", "bias")}
    function = f"{activation.__module__}.{activation.__name__}"
    write_json(folder / "config.json", config | {"activation_function": function})
    tensors = {name: as_stored(stored[prefix + name], getattr(torch, dtype)) for name in names}
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")

"""Loads the pretrained weights."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from trainer.errors import refuse
from trainer.hub import reading
from trainer.models.huggingface.architecture import KEY
from trainer.schema.model import HuggingFaceSpec

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NAMED = 3


def load_pretrained(model: Any, spec: HuggingFaceSpec) -> None:
    """Load the files' weights. A head that they lack, or have in another size, stays seeded."""
    assert spec.name is not None
    with reading(KEY, spec.name, "weights") as name:
        from transformers.utils import logging

        folder = weights_folder(name)
        _refuse_pickles(folder)
        logging.disable_progress_bar()
        # transformers knows the older names of each model's tensors.
        source, report = model.network.from_pretrained(
            folder,
            config=copy.deepcopy(model.config),
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    body = f"{source.base_model_prefix}."
    # A pooler is part of the body, but only a classifier's files have one.
    if lacking := sorted(n for n in new if n.startswith(body) and ".pooler." not in n):
        raise refuse(
            KEY,
            f"Its weights do not fit its config: {len(lacking):,} tensor(s) are missing or of "
            f"another shape, such as {', '.join(lacking[:_NAMED])}.",
        )
    own = {name.replace(".base_layer.", "."): t for name, t in model.state_dict().items()}
    for name, tensor in source.state_dict().items():
        if name not in new:
            own[name].copy_(tensor)


def weights_folder(name: str) -> Path:
    """Fetch the safetensors files alone, as transformers would ask the Hub to convert a pickle."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    wanted = ["*model*.safetensors", _INDEX]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))


def _refuse_pickles(folder: Path) -> None:
    """Refuse weights that are not safetensors, as transformers opens whatever an index lists."""
    index = folder / _INDEX
    parts = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
    if not all(part.endswith(".safetensors") for part in parts):
        raise refuse(KEY, f"Its {_INDEX} lists a file that is not safetensors.")
    if not parts and not (folder / _WHOLE).exists():
        raise refuse(KEY, f"It has no {_WHOLE}. Other formats are pickles, and are not read.")

"""Loads the pretrained weights."""

import contextlib
import copy
import json
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.errors import InputError, refuse
from trainer.hub import model_config, reading
from trainer.models.huggingface.architecture import KEY
from trainer.models.huggingface.head import head_names
from trainer.models.huggingface.text_encoder import load_dense_layers
from trainer.runtime.device import drop_pages
from trainer.schema.model import HuggingFaceSpec

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PARTS = "*model*.safetensors"
_WEIGHTS_SUFFIXES = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".h5", ".gguf")
_NARROW = {"BF16": "bfloat16", "F16": "float16"}
_NAMED = 3


def load_pretrained(model: Any, spec: HuggingFaceSpec) -> None:
    """Load the files' weights. A head that they lack, or have in another size, is seeded.

    The files are mapped, and copied a tensor at a time. So the weights are in memory once, and a
    later change of the files cannot reach them.
    """
    assert spec.name is not None
    if not spec.pretrained:
        return
    seed = getattr(model, "head_seed", None)  # without one, the model was built with random weights
    with reading(KEY, spec.name, "weights") as name, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed or 0)
        source, report = _mapped_model(model.network, model.config, _weights_folder(name))
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    body = "" if source.base_model is source else f"{source.base_model_prefix}."
    head = tuple(f"{name}." for name in head_names(source))
    in_body = (name for name in new if name.startswith(body) and not name.startswith(head))
    # A pooler is part of the body, but only a classifier's files have one.
    if lacking := sorted(name for name in in_body if ".pooler." not in f".{name}"):
        raise refuse(
            KEY,
            f"Its weights do not fit its config: {len(lacking):,} tensor(s) are missing or of "
            f"another shape, such as {', '.join(lacking[:_NAMED])}.",
        )
    if _ties_head(model) and not _ties_head(source):
        raise refuse(
            KEY,
            "Its config ties the head to the embedding, and its weights differ there. Set "
            "tie_word_embeddings to false in its config.json.",
        )
    own = {name.replace(".base_layer.", "."): t for name, t in model.state_dict().items()}
    places: dict[Tensor, list[Tensor]] = {}
    for name, tensor in source.state_dict(keep_vars=True).items():
        if name in new and name in getattr(model, "zero_if_new", ()):
            places[torch.zeros_like(tensor)] = [own[name]]
        elif seed is not None or name not in new:
            places.setdefault(tensor, []).append(own[name])
    for tensor, targets in places.items():
        for target in targets:
            target.copy_(tensor.detach())
        # A sharded model is on the meta device, and has only noted where its values are.
        if tensor.is_contiguous() and not targets[0].is_meta:
            drop_pages(tensor.data_ptr(), tensor.nbytes)
    load_dense_layers(model, spec.name)


def _ties_head(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def local_weights(name: str, network: type, config: Any) -> dict[str, Tensor] | None:
    """Map a pretrained model's tensors, if its files can be read without a download."""
    with contextlib.suppress(InputError), reading(KEY, name, "weights") as path:
        if (folder := _local_folder(path)) is not None:
            return dict(_mapped_model(network, config, folder)[0].state_dict())
    return None


def _mapped_model(network: type, config: Any, folder: Path) -> tuple[Any, dict[str, Any]]:
    """Open the files as transformers does, which knows the older names of each model's tensors."""
    from transformers.utils import logging

    _refuse_pickles(folder)
    logging.disable_progress_bar()

    def wide_vectors(self: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Files of 16-bit matrices may have norms and biases in 32 bits."""
        found = (n for n, t in self.state_dict().items() if t.ndim < 2 and t.is_floating_point())
        return {f"^{re.escape(name)}$": torch.float32 for name in found}

    members = {"__module__": network.__module__, "_get_dtype_plan": wide_vectors}
    loader: Any = type(network.__name__, (network,), members)
    source, report = loader.from_pretrained(
        folder,
        config=copy.deepcopy(config),
        dtype=getattr(torch, _narrow_dtype(_local_tensors(folder)) or "float32"),
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return source, report


def stored_dtype(name: str) -> str | None:
    """The 16-bit type that every matrix in the files has, if any. It downloads only their headers.

    A config's `dtype` may be off, so it counts only for a folder that has no weights.
    """
    from huggingface_hub import get_safetensors_metadata

    with reading(KEY, name, "weights") as path:
        if (folder := _local_folder(path)) is not None and any(folder.glob(_PARTS)):
            return _narrow_dtype(_local_tensors(folder))
        if not Path(path).is_dir():
            files = get_safetensors_metadata(path).files_metadata.values()
            tensors = (tensor for file in files for tensor in file.tensors.values())
            return _narrow_dtype((tensor.dtype, tensor.shape) for tensor in tensors)
    dtype = str(model_config(KEY, name).dtype).removeprefix("torch.")
    return dtype if dtype in _NARROW.values() else None


def typical_weight(name: str) -> float | None:
    """The median root mean square of the files' matrices and filters, if there are such files."""
    sizes = []
    with reading(KEY, name, "weights") as path:
        for part in _weights_folder(path).glob(_PARTS):
            with safe_open(part, "pt") as file:
                matrices = (t for t in map(file.get_tensor, file.keys()) if t.ndim > 1)
                sizes += [
                    t.float().square().mean().sqrt().item()
                    for t in matrices
                    if t.is_floating_point()
                ]
    return statistics.median(sizes) if sizes else None


def has_local_weights(spec: HuggingFaceSpec) -> bool:
    """Whether the model has files of weights, in any format, that need no download."""
    with reading(KEY, str(spec.name), "weights") as name:
        folder = _local_folder(name)
        return bool(folder and any(p.name.endswith(_WEIGHTS_SUFFIXES) for p in folder.iterdir()))


def _narrow_dtype(tensors: Iterator[tuple[str, list[int]]]) -> str | None:
    found = {dtype for dtype, shape in tensors if len(shape) > 1 and dtype.startswith(("F", "BF"))}
    return _NARROW.get(found.pop()) if len(found) == 1 else None


def _local_tensors(folder: Path) -> Iterator[tuple[str, list[int]]]:
    for path in folder.glob(_PARTS):
        with safe_open(path, "numpy") as file:
            for part in map(file.get_slice, file.keys()):
                yield part.get_dtype(), part.get_shape()


def _local_folder(name: str) -> Path | None:
    """The model's folder, or else what the Hub's cache has of it."""
    with contextlib.suppress(FileNotFoundError):
        return _weights_folder(name, local_files_only=True)
    return None


def _weights_folder(name: str, local_files_only: bool = False) -> Path:
    """Fetch the safetensors files alone, as transformers would ask the Hub to convert a pickle."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    wanted: dict[str, Any] = {"allow_patterns": [_PARTS, _INDEX], "ignore_patterns": "*/*"}
    return Path(snapshot_download(name, local_files_only=local_files_only, **wanted))


def _refuse_pickles(folder: Path) -> None:
    """Refuse weights that are not safetensors, as transformers opens whatever an index lists."""
    index = folder / _INDEX
    parts = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else []
    if not all(part.endswith(".safetensors") for part in parts):
        raise refuse(KEY, f"Its {_INDEX} lists a file that is not safetensors.")
    if not parts and not (folder / _WHOLE).exists():
        raise refuse(
            KEY,
            f"It has no {_WHOLE}. Other formats are pickles, and are not read. To train from "
            "random weights, set model.pretrained=false.",
        )

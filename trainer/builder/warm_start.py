"""Matches the inputs and outputs of a warm start's source to those of the new run."""

from collections.abc import Hashable
from pathlib import Path
from typing import get_args

from safetensors import safe_open

from trainer.builder.id_alignment import align_ids, unmatched_ids
from trainer.builder.preprocessing_file import load_preprocessing
from trainer.checkpoint.encrypted_text import decrypt_text
from trainer.checkpoint.inputs import reading
from trainer.checkpoint.result import PREPROCESSING
from trainer.data import Preprocessing, mismatches, names_of
from trainer.interchange.alignment import Alignment
from trainer.interchange.sources import Kind, kind_of, open_source
from trainer.interchange.warm_start import key_file_of
from trainer.models import module_of
from trainer.models.axes import Role, axes_of
from trainer.rundir.paths import run_of_weights
from trainer.schema.run import RunSpec


def source_preprocessing(spec: RunSpec) -> Preprocessing | None:
    """The preprocessing of the source of `model.init_from`, if the new run is to follow it."""
    source = spec.model.init_from
    return stored_preprocessing(spec) if source and source.align else None


def stored_preprocessing(spec: RunSpec) -> Preprocessing | None:
    """The preprocessing of the run that `model.init_from` is, is in, or came from."""
    if (source := spec.model.init_from) is None or source.strategy is not None:
        return None
    path, key_file = Path(source.path).resolve(), key_file_of(source, spec.checkpoint.key_file)
    if run := run_of_weights(path):
        return load_preprocessing(run, key_file)
    kind, stored = kind_of(Path(source.path)), None
    if kind is Kind.SAFETENSORS:
        with reading(Path(source.path)), safe_open(path, "numpy") as file:
            stored = (file.metadata() or {}).get(PREPROCESSING)
    elif kind is Kind.ENCRYPTED:
        stored = open_source(Path(source.path), key_file).metadata.get(PREPROCESSING)
    if not stored:
        return None
    return Preprocessing.parse(decrypt_text(stored.encode(), path, key_file), source.path)


def alignment_for(spec: RunSpec, new: Preprocessing) -> Alignment:
    """Where each index of the new model's tensors is found in the source's."""
    if (earlier := source_preprocessing(spec)) is None:
        return Alignment(mismatches=unmatched_ids(spec.model, new))
    alignment = Alignment(mismatches=list(mismatches(earlier, new)))
    module = module_of(spec.model, new.blueprint)
    if not getattr(module, "FOLDS_TOGETHER", False):  # each copy starts by itself
        earlier, new = (each.model_copy(update={"folds": 0}) for each in (earlier, new))
    signatures = earlier.signature, new.signature
    for role in get_args(Role):
        then, now = (getattr(names_of(fitted), role) for fitted in (earlier, new))
        if then == now or not (then and now):
            continue
        old_axes, new_axes = (
            axes_of(spec.model, signature, new.blueprint, role, names)
            for signature, names in zip(signatures, (then, now), strict=True)
        )
        if not new_axes:
            alignment.unplaced[role] = len(now)
        for (name, dimension), names in new_axes.items():
            old_names = old_axes.get((name, dimension), [])
            alignment.add(name, dimension, len(old_names), _places(old_names, names))
    align_ids(alignment, spec.model, earlier, new)
    return alignment


def _places(old: list[Hashable], new: list[Hashable]) -> list[int | None]:
    places = {name: place for place, name in enumerate(old)}
    return [places.get(name) for name in new]

"""Finds each part's array of inputs, and its labels."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from trainer.data import cache
from trainer.data.answers import Answers
from trainer.data.arrays.formats import Catalog, archive_catalog, folder_catalog, npy_name, open_npy
from trainer.data.arrays.names import (
    Name,
    bare,
    inputs_among,
    labels_like,
    labels_paired,
    labels_plain,
)
from trainer.data.memory import check_examples
from trainer.data.parts import TRAIN
from trainer.data.stored_array import StoredArray
from trainer.errors import InputError, did_you_mean, refuse
from trainer.wording import listing, quoted

MAX_EXAMPLES = 100_000_000
MAX_VALUES = 2**24
"""In one example."""


@dataclass(frozen=True)
class Pair:
    catalog: Catalog
    inputs_name: str
    label_names: list[str]
    """All that fit. Only whoever wants the labels needs it to be one."""

    @cached_property
    def inputs(self) -> StoredArray:
        array = self.catalog[self.inputs_name]()
        shape = list(array.shape)
        if array.dtype.kind in "SU":
            raise refuse(str(array), "It holds text, and inputs must be numbers.")
        if not shape or 0 in shape:
            raise refuse(str(array), f"It has shape {shape}, and so no examples.")
        if shape[0] > MAX_EXAMPLES or math.prod(shape[1:]) > MAX_VALUES:
            limits = f"{MAX_EXAMPLES:,} examples of {MAX_VALUES:,} numbers"
            raise refuse(str(array), f"It has shape {shape}; the limits are {limits}.")
        cache.check_size(math.prod(shape) * max(4, array.dtype.itemsize), str(array))
        check_examples(shape[0], array.path)
        return array

    @property
    def path(self) -> Path:
        return self.inputs.path

    def labels(self) -> Answers:
        count = self.inputs.shape[0]
        if len(self.label_names) != 1:
            others = sorted(set(self.label_names or self.catalog) - {self.inputs_name})
            raise refuse(
                "data.label",
                f"{'Several arrays are' if self.label_names else 'No array is'} named like the "
                f"labels of {self.inputs}, as y_train is for x_train. "
                + (f"Name one of: {listing(others)}." if others else "There is no other array."),
            )
        array = self.catalog[self.label_names[0]]()
        if array.shape[:1] == (count,) and sum(side > 1 for side in array.shape[1:]) > 1:
            raise refuse(
                str(array),
                f"It has shape {list(array.shape)}, as masks do. Learning to predict an array for "
                "each example, as in segmentation, is not supported yet.",
            )
        if array.shape[:1] != (count,) or len(array.shape) > 2 or not array.nbytes:
            reason = f"It has shape {list(array.shape)}, and {self.inputs} has {count:,} examples."
            raise refuse(str(array), f"{reason} Each needs one label.")
        values = array.read().reshape(count, -1)
        if values.shape[1] == 1:
            return Answers.of_values(array.path, values[:, 0])
        if values.dtype.kind in "SU" or not np.isin(values, (0, 1)).all():
            raise refuse(
                str(array),
                f"It has {values.shape[1]:,} values an example. A label is one number or text, or "
                "a row of 0s and 1s.",
            )
        return Answers.of_flags(array.path, values)


def find_pairs(
    path: Path, key: str, inputs: str | None, label: str | None, strict: bool
) -> dict[str, Pair]:
    """By part. Unless `strict`, the names `inputs` and `label` are only tried first."""
    if not path.exists():
        raise refuse(key, f"There is no file or folder {path}.")
    alone = None if path.is_dir() else npy_name(path.name)
    if alone:
        catalog, names = folder_catalog(path.parent) | {alone: partial(open_npy, path)}, [alone]
    else:
        catalog = folder_catalog(path) if path.is_dir() else archive_catalog(path, key)
        names = inputs_among(catalog, inputs) if inputs else []
        if not names and not (inputs and strict):
            names = inputs_among([name for name in catalog if name != label], None)
    if strict and inputs and not inputs_among(names, inputs):
        raise _no_such("data.inputs", inputs, path, names if alone else list(catalog))
    if strict and label and not inputs_among(catalog, label):
        raise _no_such("data.label", label, path.parent if alone else path, list(catalog))

    # Beside new.npy, y.npy more likely holds the labels of x.npy.
    its_own = strict or not alone or bool(inputs and inputs_among(names, inputs))
    by_part = defaultdict(list)
    for name in names:
        by_part[(len(names) > 1 and Name.of(name).part) or TRAIN].append(name)
    if not names or len(by_part) < len(names):
        subject = "data.inputs" if strict else key
        arrays = listing(sorted(catalog)) or "no array"
        raise refuse(subject, f"Which array holds the inputs is unclear. {path} has: {arrays}.")

    def labels_of(name: str) -> list[str]:
        found = labels_like(catalog, name, label) if label and its_own else []
        if strict and label:
            exact = bare(label) in catalog and len(names) == 1 and bare(label) != name
            return [bare(label)] if exact else found
        found = found or labels_paired(catalog, name)
        return found or (labels_plain(catalog, name) if its_own else [])

    return {part: Pair(catalog, name, labels_of(name)) for part, (name,) in by_part.items()}


def _no_such(key: str, name: str, path: Path, names: list[str]) -> InputError:
    hint = did_you_mean(bare(name), names)
    return refuse(
        key, f"{path} has no array {quoted(name)}.{hint} It has: {listing(sorted(names))}."
    )

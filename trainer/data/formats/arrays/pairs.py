"""Finds each split's array of inputs, and the arrays of its labels, weights, groups and times."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from trainer.data import cache
from trainer.data.cells import Column
from trainer.data.examples import Examples, LabelCells, column_of_values, reader_of
from trainer.data.formats.arrays.files import (
    Catalog,
    archive_catalog,
    folder_catalog,
    npy_name,
    open_npy,
)
from trainer.data.formats.arrays.names import (
    ArrayName,
    bare,
    inputs_among,
    labels_like,
    labels_paired,
    labels_plain,
)
from trainer.data.formats.stored_array import StoredArray
from trainer.data.memory import check_examples, check_memory
from trainer.data.parsing.dates import CellReader
from trainer.data.splits import TRAIN
from trainer.errors import InputError, did_you_mean, refuse
from trainer.wording import listing, quoted

MAX_EXAMPLES = 100_000_000
MAX_VALUES = 2**24
"""In one example."""
_MEMORY_PER_LABEL_VALUE = 32


@dataclass(eq=False)
class ArrayExamples(Examples):
    """An array of inputs, among the other arrays of its file or folder."""

    catalog: Catalog
    inputs_name: str
    label_names: list[str]
    """All that fit. Only whoever wants the labels needs it to be one."""
    alone: bool = True
    """Whether it is the training data's only split, so that any array may be named as its own."""
    has_own_names: bool = True
    """False if the arrays beside it more likely belong to other inputs."""

    @cached_property
    def inputs(self) -> StoredArray:
        array = self.catalog[self.inputs_name]()
        shape = list(array.shape)
        if array.dtype.kind in "SUM":
            raise refuse(str(array), "It holds text or dates, and inputs must be numbers.")
        if not shape or 0 in shape:
            raise refuse(str(array), f"It has shape {shape}, and so no examples.")
        if shape[0] > MAX_EXAMPLES or math.prod(shape[1:]) > MAX_VALUES:
            limits = f"{MAX_EXAMPLES:,} examples of {MAX_VALUES:,} numbers"
            raise refuse(str(array), f"It has shape {shape}; the limits are {limits}.")
        cache.check_size(math.prod(shape) * max(4, array.dtype.itemsize), str(array))
        check_examples(shape[0], array.path)
        return array

    @cached_property
    def path(self) -> Path:  # type: ignore[override]
        return self.inputs.path

    def __len__(self) -> int:
        return self.inputs.shape[0]

    def has_column(self, name: str) -> bool:
        return bool(self.named_like(name))

    def column(self, name: str, key: str) -> tuple[Column, CellReader]:
        found = self.named_like(name)
        if len(found) != 1:
            raise _no_such(key, name, self.path, sorted(set(self.catalog) - {self.inputs_name}))
        array = self.catalog[found[0]]()
        if array.shape not in ((len(self),), (len(self), 1)):
            shapes = f"{array} has shape {list(array.shape)}, for {len(self):,} examples"
            raise refuse(key, f"{shapes}. Each needs one value.")
        column = column_of_values(array.path, found[0], array.read().ravel())
        return column, reader_of(column)

    def named_like(self, name: str) -> list[str]:
        """The arrays that `name` stands for in this split: `w_test` for `w_train`."""
        if not self.has_own_names:
            return []
        found = labels_like(self.catalog, self.inputs_name, name)
        exact = self.alone and bare(name) in self.catalog and bare(name) != self.inputs_name
        return [bare(name)] if exact and not found else found

    def labels(self) -> LabelCells:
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
        if array.shape[:1] != (count,) or not array.nbytes:
            reason = f"It has shape {list(array.shape)}, and {self.inputs} has {count:,} examples."
            raise refuse(str(array), f"{reason} Each needs one label.")
        several = array.shape[1:] not in ((), (1,))
        if array.dtype.kind in ("SUM" if several else "M"):
            reason = "A label is one text, one number, or an array of numbers."
            raise refuse(str(array), f"It holds {array.dtype.name} {list(array.shape)}. {reason}")
        check_memory(_MEMORY_PER_LABEL_VALUE * math.prod(array.shape), array.path, "data.label")
        return LabelCells.of_array(array.path, array.read() if several else array.read().ravel())


def find_pairs(
    path: Path,
    key: str,
    inputs: str | None,
    label: str | None,
    strict: bool,
    others: Collection[str] = (),
) -> dict[str, ArrayExamples]:
    """Find the examples of each split at `path`.

    Unless `strict`, the names `inputs` and `label` are only tried first. `others` name arrays that
    are not the inputs, such as weights.
    """
    if not path.exists():
        raise refuse(key, f"There is no file or folder {path}.")
    alone = None if path.is_dir() else npy_name(path.name)
    if alone:
        catalog, names = folder_catalog(path.parent) | {alone: partial(open_npy, path)}, [alone]
    else:
        catalog = folder_catalog(path) if path.is_dir() else archive_catalog(path, key)
        names = inputs_among(catalog, inputs) if inputs else []
        if not names and not (inputs and strict):
            taken = {label, *(name for other in others for name in inputs_among(catalog, other))}
            names = inputs_among([name for name in catalog if name not in taken], None)
    if strict and inputs and not inputs_among(names, inputs):
        raise _no_such("data.inputs", inputs, path, names if alone else list(catalog))
    if strict and label and not inputs_among(catalog, label):
        raise _no_such("data.label", label, path.parent if alone else path, list(catalog))

    # Beside new.npy, y.npy more likely holds the labels of x.npy.
    its_own = strict or not alone or bool(inputs and inputs_among(names, inputs))
    by_part = defaultdict(list)
    for name in names:
        by_part[(len(names) > 1 and ArrayName.of(name).part) or TRAIN].append(name)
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

    return {
        part: ArrayExamples(catalog, name, labels_of(name), len(names) == 1 and strict, its_own)
        for part, (name,) in by_part.items()
    }


def _no_such(key: str, name: str, path: Path, names: list[str]) -> InputError:
    hint = did_you_mean(bare(name), names)
    return refuse(
        key, f"{path} has no array {quoted(name)}.{hint} It has: {listing(sorted(names))}."
    )

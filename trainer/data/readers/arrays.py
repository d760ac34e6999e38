"""`data=arrays`: an example along the first axis of an array."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from trainer.data import cache
from trainer.data.cells import Floats, Indices, evenly
from trainer.data.columns.array import ArraysFeatures
from trainer.data.columns.array_profiles import check_array_drift
from trainer.data.columns.array_scaling import fit_array, store_array
from trainer.data.columns.base import LabelEncoder
from trainer.data.copies import Values, chance_of_each, comparable_numbers, hash_rows
from trainer.data.examples import LabelCells, Selection
from trainer.data.formats.arrays.files import memory_catalog, npy_name
from trainer.data.formats.arrays.pairs import ArrayExamples, find_pairs
from trainer.data.readers.base import DataReader, ReadContext, hashed_source
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.splits import SPLIT_NAMES, TRAIN, held_out_split
from trainer.errors import refuse
from trainer.schema.data import ArraysSpec
from trainer.wording import listing

_FIRST_COLUMNS = 32
_VALUES_SAMPLED = 2**22
_MOST_COLUMNS = 4096
"""Examples of more numbers than this are not equal by chance."""


class ArraysReader(DataReader[ArraysSpec, ArrayExamples, ArraysFeatures]):
    """Finds arrays by their names, and reads them a block at a time."""

    def __init__(self, spec: ArraysSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._inputs_name = spec.inputs

    def read(self, path: Path, key: str) -> dict[str, ArrayExamples]:
        spec, others = self.spec, list(self.other_roles.values())
        if self.fitted and key not in SPLIT_NAMES:
            features = cast(ArraysFeatures, self.fitted.features)
            if (given := self.context.arrays) is not None:
                name = next(iter(given)) if len(given) == 1 else features.inputs_name
                if name not in given:
                    raise refuse(key, f"The model takes one array. Give it alone, or as {name}.")
                return {TRAIN: ArrayExamples(memory_catalog(given, path), name, [])}
            others = [*others, *filter(None, [self.fitted.weight])]
            return find_pairs(path, key, features.inputs_name, features.label_name, False, others)
        if key != TRAIN:
            return find_pairs(path, key, self._inputs_name, spec.label, False, others)
        if self.fitted is None:
            _check_beside(spec)
        found = find_pairs(path, key, spec.inputs, spec.label, True, others)
        if TRAIN not in found:
            return found
        train = found[TRAIN]
        self._inputs_name = train.inputs_name
        if not (self.fitted.label if self.fitted else self.context.request.required or spec.label):
            if unused := train.label_names:
                self.notices.append(
                    f"{listing(unused)} is not used. data.label makes it the label."
                )
            return found
        self.refuse_label_in_other_role(
            lambda name: bool({*train.named_like(name)} & {*train.label_names})
        )
        # A competition's x_test comes with no y_test.
        for part in sorted(part for part in found if part != TRAIN and not found[part].label_names):
            self.notices.append(f"{found.pop(part).inputs} has no labels, and is left out.")
        return found

    def label_cells(self, examples: ArrayExamples) -> LabelCells:
        return examples.labels()

    def compared(
        self, chosen: Selection[ArrayExamples], features: ArraysFeatures | None
    ) -> Iterator[Values]:
        array = chosen.examples.inputs
        width = math.prod(array.shape[1:])

        def numbers(places: Indices | slice) -> Iterator[Floats]:
            for rows in cache.in_blocks(chosen.rows, 8 * width):
                values = array.read(rows).reshape(len(rows), width)[:, places]
                yield comparable_numbers(values.astype(np.float64))

        # A few numbers tell most examples apart, and then the rest need not be hashed.
        if width > _FIRST_COLUMNS:
            yield hash_rows(numbers(evenly(np.arange(width), _FIRST_COLUMNS)))
        yield hash_rows(numbers(slice(None)))

    def chances(self, whole: Selection[ArrayExamples]) -> Iterator[Floats]:
        array = whole.examples.inputs
        width = math.prod(array.shape[1:])
        if width > _MOST_COLUMNS:
            yield np.zeros(1)
        else:
            sample = evenly(whole.rows, _VALUES_SAMPLED // width)
            columns = np.asarray(array.read(sample), np.float64).reshape(len(sample), -1).T
            yield from map(chance_of_each, columns)

    def fit(self, train: Selection[ArrayExamples]) -> ArraysFeatures:
        examples, integers = train.examples, self.context.keep_integers
        names = examples.inputs_name, None if train.labels is None else examples.label_names[0]
        return fit_array(
            examples.inputs, train.rows, self.spec.normalize, integers, names, self.notices
        )

    def encode(
        self,
        chosen: Selection[ArrayExamples],
        key: str,
        features: ArraysFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        return hashed_source(
            store_array(chosen.examples.inputs, chosen.rows, features), chosen, label
        )

    def check_drift(
        self, chosen: Selection[ArrayExamples], source: Source, features: ArraysFeatures
    ) -> None:
        check_array_drift(
            chosen.examples.inputs, chosen.rows, features, self.spec.allow_drift, self.notices
        )

    def open_rows(self, path: Path, key: str, features: ArraysFeatures) -> InputRows:
        if self.context.records is not None:
            raise refuse(key, "The model takes arrays. Give an npy, npz or safetensors file.")
        chosen = Selection.all_of(held_out_split(self.read(path, key), key, self.notices))
        source, _ = self.encode(chosen, key, features, None)
        self.check_drift(chosen, source, features)
        carried = {"index": [str(row) for row in chosen.rows.tolist()]}
        return InputRows(source.fields, source.take, source.origins, carried)


open_reader = ArraysReader


def _check_beside(spec: ArraysSpec) -> None:
    """Refuse a label's file in another folder, as only its name is used."""
    if spec.path and spec.label and npy_name(spec.label) and "/" in spec.label:
        folder = Path(spec.path) if Path(spec.path).is_dir() else Path(spec.path).parent
        if Path(spec.label).expanduser().parent.resolve() != folder.resolve():
            raise refuse("data.label", f"The file must lie beside the inputs, in {folder}.")

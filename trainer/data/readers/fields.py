"""Files to score or predict with a model that was trained on mappings: an array for each field."""

from pathlib import Path
from typing import Any, cast

from trainer.data import cache
from trainer.data.columns.base import Features, LabelEncoder
from trainer.data.columns.fields import FieldsFeatures
from trainer.data.examples import LabelCells, Selection
from trainer.data.formats.arrays.files import archive_catalog, folder_catalog, memory_catalog
from trainer.data.formats.arrays.pairs import ArrayExamples
from trainer.data.readers.base import DataReader, label_fields
from trainer.data.sources import Arrays, Source
from trainer.data.sources.arrays import ArraySource, InputRows
from trainer.data.splits import TRAIN
from trainer.errors import refuse
from trainer.schema.data import ArraysSpec
from trainer.signature import TARGET, WEIGHT
from trainer.wording import listing


class FieldsReader(DataReader[ArraysSpec, ArrayExamples, FieldsFeatures]):
    """Finds each field by its exact name. It never imports the dataset's code."""

    @property
    def _features(self) -> FieldsFeatures:
        assert self.fitted
        return cast(FieldsFeatures, self.fitted.features)

    def read(self, path: Path, key: str) -> dict[str, ArrayExamples]:
        names, label = [*self._features.arrays], self._features.label_name
        wanted = f"an .npz or .safetensors file, or a folder of .npy, with {listing(names)}"
        is_archive = path.suffix.lower() in (".npz", ".safetensors")
        if self.context.arrays is not None:
            catalog, wanted = memory_catalog(self.context.arrays, path), listing(names)
        elif self.context.records is not None or not (is_archive or path.is_dir()):
            raise refuse(key, f"The model takes named arrays. Give {wanted}.")
        else:
            catalog = folder_catalog(path) if path.is_dir() else archive_catalog(path, key)
        if not (found := [name for name in names if name in catalog]):
            raise refuse(key, f"{path} has {listing([*catalog]) or 'no array'}. Give {wanted}.")
        return {TRAIN: ArrayExamples(catalog, found[0], [label] if label else [])}

    def label_cells(self, examples: ArrayExamples) -> LabelCells:
        _require(examples, examples.label_names)
        return examples.labels()

    def fit(self, train: Selection[ArrayExamples]) -> FieldsFeatures:
        return self._features

    def encode(
        self,
        chosen: Selection[ArrayExamples],
        key: str,
        features: FieldsFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        _require(chosen.examples, [*features.arrays])
        arrays = _inputs(chosen, features) | named_label_fields(chosen, features, label)
        return ArraySource(arrays, chosen.origins), ""  # no run is resumed on it

    def open_rows(self, path: Path, key: str, features: FieldsFeatures) -> InputRows:
        """Take the fields that are there: only the model knows which of them it needs."""
        chosen = Selection.all_of(self.read(path, key)[TRAIN])
        source = ArraySource(_inputs(chosen, features), chosen.origins)
        carried = {"index": [str(row) for row in chosen.rows.tolist()]}
        return InputRows(source.fields, source.take, source.origins, carried)


open_reader = FieldsReader


def named_label_fields(
    chosen: Selection[Any], features: Features, label: LabelEncoder | None
) -> Arrays:
    """Encode the targets and weights, under the names that the dataset gives them."""
    names = {TARGET: features.target_field, WEIGHT: features.weight_field}
    return {names[role]: array for role, array in label_fields(chosen, label).items()}


def _require(examples: ArrayExamples, names: list[str]) -> None:
    if absent := [name for name in names if name not in examples.catalog]:
        has = listing([*examples.catalog])
        raise refuse(
            "input", f"Scoring needs every field. It lacks {listing(absent)}, and has {has}."
        )


def _inputs(chosen: Selection[ArrayExamples], features: FieldsFeatures) -> Arrays:
    examples, arrays = chosen.examples, {}
    for name, field in features.fields.items():
        if name not in examples.catalog:
            continue
        array, shape = examples.catalog[name](), (len(examples), *field.shape)
        if array.shape != shape or array.dtype.kind not in "biuf":
            found = f"{array.dtype.name} {list(array.shape)}"
            raise refuse(str(array), f"It is {found}, and the model takes numbers {list(shape)}.")
        # It is read once, so a large one needs no name in the cache.
        with cache.confidential(True):
            blocks = array.read_as(chosen.rows, field.dtype)
            arrays[name] = cache.store(
                (len(chosen.rows), *shape[1:]), field.dtype, blocks, str
            ).array
    return arrays

"""Labels and splits for pictures and arrays, settled before any input is decoded."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from trainer.data.answers import Answers, AnyLabel
from trainer.data.arrays.features import ArraysFeatures
from trainer.data.cache import Stored
from trainer.data.dataset import Dataset, Split
from trainer.data.images.features import ImagesFeatures
from trainer.data.labels import ClassLabel, NumberLabel
from trainer.data.parts import PART_NAMES, TEST, TRAIN, VALID, held_out_part
from trainer.data.preprocessing import Preprocessing
from trainer.data.split import split_rows
from trainer.data.table.cells import Indices
from trainer.data.table.multilabel import MultiLabel
from trainer.data.text.features import TextFeatures
from trainer.data.unchanged import Explain, check_unchanged, other_examples
from trainer.errors import Problems, refuse
from trainer.spec.data.parted import PartedDataSpec
from trainer.wording import counted, listing

_USUAL_VALID = 0.2


class Examples(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def labels(self) -> Callable[[], Answers]: ...


Source = TypeVar("Source", bound=Examples)


@dataclass(frozen=True)
class Portion(Generic[Source]):
    """The examples of a source that make one split."""

    source: Source
    rows: Indices
    labels: NDArray[Any]
    origins: Indices

    def take(self, chosen: Indices) -> "Portion[Source]":
        return Portion(self.source, self.rows[chosen], self.labels[chosen], self.origins[chosen])

    def split(self, inputs: Stored, label: AnyLabel) -> Split:
        targets = self.labels if isinstance(label, MultiLabel) else label.targets(self.labels)
        return Split(inputs.array, targets, self.origins)


@dataclass(frozen=True)
class Divided(Generic[Source]):
    portions: dict[str, Portion[Source]]
    label: AnyLabel
    task_reason: str

    def dataset(
        self,
        features: ImagesFeatures | ArraysFeatures,
        inputs: Mapping[str, Stored],
        fitted: Preprocessing | None,
        notices: list[str],
    ) -> Dataset:
        splits = {key: part.split(inputs[key], self.label) for key, part in self.portions.items()}
        digests = {
            key: hashlib.sha256(inputs[key].digest.encode() + split.targets.tobytes()).hexdigest()
            for key, split in splits.items()
        }
        return self.assemble(features, splits, digests, other_examples, fitted, notices)

    def assemble(
        self,
        features: ImagesFeatures | ArraysFeatures | TextFeatures,
        splits: Mapping[str, Split],
        digests: dict[str, str],
        explain: Explain,
        fitted: Preprocessing | None,
        notices: list[str],
    ) -> Dataset:
        """The dataset of splits that are encoded already. On a resume, they must be the run's."""
        if fitted:
            check_unchanged(fitted.digests, digests, explain)
        fitted = fitted or Preprocessing(
            features=features,
            label=self.label,
            task_reason=self.task_reason,
            digests=digests,
            examples=len(splits[TRAIN]),
        )
        return Dataset(splits[TRAIN], splits.get(VALID), splits.get(TEST), fitted, notices)


def divide(
    spec: PartedDataSpec,
    find: Callable[[Path, str], Mapping[str, Source]],
    task_type: str,
    fitted: Preprocessing | None,
    notices: list[str],
) -> Divided[Source]:
    """`find` gives the parts at the path that a key names. Undivided data is one training part."""
    sources = _sources(spec, find, notices)
    labels = sources[TRAIN].labels()
    if fitted is None:
        label, reason = labels.infer(task_type, notices)
    elif task_type in ("auto", fitted.task_type):
        label, reason = label_of(fitted), fitted.task_reason
    else:
        raise refuse("task.type", f"The run's task is {fitted.task_type}, and cannot change.")

    portions, problems = {}, Problems()
    for key, source in sources.items():
        with problems.collect():
            own = labels if key == TRAIN else source.labels()
            portions[key] = labelled(source, own, label, notices)
    problems.raise_if_any()
    if isinstance(label, ClassLabel):
        _tell_of_absent_classes(portions, label, notices)

    whole = portions[TRAIN]
    valid = _USUAL_VALID if spec.valid is None and VALID not in sources else spec.valid
    shares = [share if isinstance(share, float) else 0.0 for share in (valid, spec.test)]
    strata = whole.labels if isinstance(label, ClassLabel) else np.zeros(len(whole.rows))
    chosen = split_rows(strata.astype(np.int64), shares[0], shares[1], spec.split_seed)
    for key, rows in zip((TRAIN, VALID, TEST), chosen, strict=True):
        if len(rows):
            portions[key] = whole.take(rows)
    if fitted is None and isinstance(label, NumberLabel):
        label = label.scaled_to(portions[TRAIN].labels)
    return Divided(portions, label, reason)


def label_of(fitted: Preprocessing) -> AnyLabel:
    return cast(AnyLabel, fitted.label)


def labelled(
    source: Source, labels: Answers, label: AnyLabel, notices: list[str]
) -> Portion[Source]:
    """The examples that have a label."""
    column = labels.column
    values, present = labels.read(label)
    absent = ~present
    if absent.all():
        raise refuse(str(source.path), "No example has a label.")
    if absent.any():
        notices.append(
            f"{column.path.name}: skipped {counted(int(absent.sum()), 'example')} without a label, "
            f"the first at {column.where(int(absent.argmax()))}."
        )
    rows = np.flatnonzero(present)
    return Portion(source, rows, values[rows], column.lines[rows])


def _sources(
    spec: PartedDataSpec, find: Callable[[Path, str], Mapping[str, Source]], notices: list[str]
) -> dict[str, Source]:
    if spec.path is None:
        raise refuse(TRAIN, "No data is given. Set data.path to a file or a folder.")
    own: Mapping[str, Source] = {}
    named, problems = {}, Problems()
    with problems.collect():
        own = find(Path(spec.path), TRAIN)
        if TRAIN not in own:
            raise refuse(TRAIN, f"{spec.path} holds held-out examples only, and no training part.")
    settings = {VALID: spec.valid, TEST: spec.test}
    for key, setting in settings.items():
        if isinstance(setting, str):
            with problems.collect():
                named[key] = held_out_part(find(Path(setting), key), key, notices)
    problems.raise_if_any()
    for key, setting in settings.items():
        if key in own and setting is not None:
            notices.append(f"{key} is set, so the {PART_NAMES[key]} part of data.path is left out.")
    return {key: source for key, source in own.items() if settings.get(key) is None} | named


def _tell_of_absent_classes(
    portions: Mapping[str, Portion[Source]], label: ClassLabel, notices: list[str]
) -> None:
    for key, portion in portions.items():
        counts = np.bincount(portion.labels.astype(np.int64), minlength=len(label.classes))
        if absent := [label.classes[at] for at in np.flatnonzero(counts == 0)]:
            notices.append(f"The {PART_NAMES[key]} set has no example of: {listing(absent)}.")

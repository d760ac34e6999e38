"""Labels and splits for pictures and arrays, settled before any input is decoded."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from trainer.data.answers import Answers, AnyLabel
from trainer.data.arrays.features import ArraysFeatures
from trainer.data.cache import Stored
from trainer.data.copies import (
    Values,
    count_seen,
    describe_copies,
    has_copies,
    number_copies,
    repeat_by_chance,
)
from trainer.data.dataset import Dataset, Split
from trainer.data.drift import refuse_drift
from trainer.data.images.features import ImagesFeatures
from trainer.data.labels import ClassLabel, NumberLabel
from trainer.data.parts import PART_NAMES, TEST, TRAIN, VALID, held_out_part
from trainer.data.preprocessing import Preprocessing
from trainer.data.split import split_copies, split_rows
from trainer.data.table.cells import Floats, Indices
from trainer.data.table.multilabel import MultiLabel
from trainer.data.text.features import TextFeatures
from trainer.data.unchanged import Explain, check_unchanged, other_examples
from trainer.errors import Problems, refuse
from trainer.schema.data.parted import PartedDataSpec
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

    def check_labels(self, label: AnyLabel, allow_drift: bool, notices: list[str]) -> None:
        """Refuses numbers that are unlike the training labels, unless that is allowed."""
        if isinstance(label, NumberLabel) and label.profile:
            mismatch = label.profile.mismatch(self.labels)
            refuse_drift(f"The labels of {self.source.path}", mismatch, allow_drift, notices)

    def split(self, inputs: Stored, label: AnyLabel) -> Split:
        targets = self.labels if isinstance(label, MultiLabel) else label.targets(self.labels)
        return Split(inputs.array, targets, self.origins)


@dataclass(frozen=True)
class Draw(Generic[Source]):
    """How held-out examples are drawn at random."""

    whole: Portion[Source]
    strata: Indices
    shares: tuple[float, float]
    """For validation and test."""
    seed: int
    chosen: list[str]
    """The held-out sets that the user chose instead."""

    def portions(self, copies: Indices | None) -> dict[str, Portion[Source]]:
        if copies is None:
            parts = split_rows(self.strata, *self.shares, self.seed)
        else:
            parts = split_copies(copies, self.strata, *self.shares, self.seed)
        by_key = zip((TRAIN, VALID, TEST), parts, strict=True)
        return {key: self.whole.take(rows) for key, rows in by_key if len(rows)}


@dataclass(frozen=True)
class Divided(Generic[Source]):
    portions: dict[str, Portion[Source]]
    label: AnyLabel
    task_reason: str
    draw: Draw[Source]
    copies_together: bool = False
    seen: dict[str, int] = field(default_factory=dict)

    def around_copies(
        self,
        compare: Callable[[Portion[Source]], Iterator[Values]],
        fitted: Preprocessing | None,
        notices: list[str],
        chances: Iterable[Floats] | None = None,
    ) -> "Divided[Source]":
        """Keeps copies together where the split is random, and counts them where it was chosen.

        `compare` gives the columns in which copies are equal. `chances` is for `repeat_by_chance`.
        """
        divided, draw = self, self.draw
        if any(draw.shares) and (fitted is None or fitted.copies_together):
            copies = number_copies(compare(draw.whole), len(draw.whole.rows))
            if fitted or (has_copies(copies) and not repeat_by_chance(copies, chances)):
                portions = self.portions | draw.portions(copies)
                label = self.label if fitted else _scaled(self.label, portions[TRAIN])
                divided = replace(self, portions=portions, label=label, copies_together=True)
                notices.append(describe_copies(copies))
        sets = {key: compare(divided.portions[key]) for key in (TRAIN, *draw.chosen)}
        return replace(divided, seen=count_seen(sets, notices))

    def unchecked(self, fitted: Preprocessing | None) -> dict[str, Portion[Source]]:
        """The portions that may be unlike the data that the features were fitted to."""
        if fitted is None:
            return {key: self.portions[key] for key in self.draw.chosen}
        # A resume's data is known by its digests. A warm start's has none yet.
        return {} if fitted.digests else self.portions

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
            fitted = check_unchanged(fitted, digests, explain)
        fitted = fitted or Preprocessing(
            features=features,
            label=self.label,
            task_reason=self.task_reason,
            digests=digests,
            copies_together=self.copies_together,
            examples=len(splits[TRAIN]),
        )
        return Dataset(
            splits[TRAIN], splits.get(VALID), splits.get(TEST), fitted, notices, self.seen
        )


def divide(
    spec: PartedDataSpec,
    find: Callable[[Path, str], Mapping[str, Source]],
    task_type: str,
    fitted: Preprocessing | None,
    notices: list[str],
) -> Divided[Source]:
    """`find` gives the parts at the path that a key names. Undivided data is one training part.

    The split takes no account of copies until `around_copies` is called.
    """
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
    valid, test = (share if isinstance(share, float) else 0.0 for share in (valid, spec.test))
    strata = whole.labels if isinstance(label, ClassLabel) else np.zeros(len(whole.rows))
    chosen = [key for key in portions if key != TRAIN]
    draw = Draw(whole, strata.astype(np.int64), (valid, test), spec.split_seed, chosen)
    portions |= draw.portions(None)
    if fitted is None:
        label = _scaled(label, portions[TRAIN])
        for key in chosen:
            portions[key].check_labels(label, spec.allow_drift, notices)
    return Divided(portions, label, reason, draw)


def _scaled(label: AnyLabel, training: Portion[Source]) -> AnyLabel:
    return label.scaled_to(training.labels) if isinstance(label, NumberLabel) else label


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

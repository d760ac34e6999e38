"""What the pipeline asks of a kind of data."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.data.cache import HashedArray
from trainer.data.cells import Column, Floats, Indices
from trainer.data.columns.base import Features, LabelEncoder
from trainer.data.columns.chat import ChatModel
from trainer.data.columns.label_inference import infer_label
from trainer.data.columns.text_pairs import TextEncoder
from trainer.data.copies import Values, has_copies, number_copies, repeat_by_chance
from trainer.data.examples import E, LabelCells, Selection, TableExamples
from trainer.data.formats.pictures.framing import Framing
from trainer.data.formats.tables.reading import read_records, read_table
from trainer.data.holdout import Shares, hold_out
from trainer.data.parsing.dates import CellReader
from trainer.data.preprocessing import Preprocessing
from trainer.data.saved import CURRENT_RULES, FileRules
from trainer.data.sources import Arrays, Source
from trainer.data.sources.arrays import ArraySource, InputRows
from trainer.data.splits import SPLIT_NAMES, TRAIN
from trainer.errors import Problem, Problems, refuse
from trainer.schema.data.base import BaseDataSpec
from trainer.schema.data.reading import ReadingSpec
from trainer.schema.task.base import LabelRequest
from trainer.signature import INPUTS, TARGET, WEIGHT
from trainer.wording import counted

S = TypeVar("S", bound=BaseDataSpec)
F = TypeVar("F", bound=Features)

_CELL_KEYS = ("decimal", "date_order", "time_zone")


@dataclass(frozen=True)
class ReadContext:
    """What a reader is told, besides its config."""

    request: LabelRequest
    fitted: Preprocessing | None
    """None for a new run."""
    keep_integers: bool = False
    embeds: bool = False
    chat_model: ChatModel = field(default_factory=ChatModel)
    scored: Path | None = None
    """The file that a trained model is to be scored on, if it is not the run's own data."""
    records: pa.Table | None = None
    """Rows in memory, which are read in place of a file."""
    arrays: Mapping[str, Any] | None = None
    """Likewise arrays, by name."""
    notices: list[str] = field(default_factory=list)
    earlier: Preprocessing | None = None
    """That of a warm start's source."""
    text_encoder: TextEncoder = field(default_factory=TextEncoder)
    framing: Framing | None = None
    """How a pretrained model's pictures are resized and cropped."""


class DataReader(ABC, Generic[S, E, F]):
    """The steps of the pipeline that depend on the kind of data, in the order of their calls.

    The module named after a `data.type` has `open_reader(spec, context)`, which makes one. It needs
    `read`, `label_cells`, `fit`, `encode` and `open_rows`. Only the last three touch the inputs.
    """

    def __init__(self, spec: S, context: ReadContext) -> None:
        self.spec, self.context = spec, context
        self.fitted, self.notices = context.fitted, context.notices

    @abstractmethod
    def read(self, path: Path, key: str) -> Mapping[str, E]:
        """The examples at the path that config `key` names, by split. Undivided is `TRAIN`."""

    def read_training(self) -> Mapping[str, E]:
        """The examples of `data.path`, by split. A kind with `data.mix` reads its sources here."""
        return self.read(Path(str(self.spec.path)), TRAIN)

    @abstractmethod
    def label_cells(self, examples: E) -> LabelCells:
        """The labels as the file holds them."""

    def has_label(self, examples: E) -> bool:
        """Whether there is a label for a task that can do without one."""
        return getattr(self.spec, "label", None) is not None

    def fit_label(self, examples: E) -> tuple[LabelEncoder | None, str]:
        """Tell the kind of the label from all of `data.path`, and give the reason for it."""
        request = self.context.request
        if not (request.required or self.has_label(examples)):
            return None, NO_LABEL
        return infer_label(self.label_cells(examples), request.kind, self.notices)

    def select(self, examples: E, label: LabelEncoder | None) -> Selection[E]:
        """Parse the labels, and leave out the examples that lack one."""
        if label is None:
            return Selection.all_of(examples)
        cells = self.label_cells(examples)
        labels, present = label.read(cells)
        if not present.all():
            self.report_unlabelled(cells.column, np.flatnonzero(~present))
        return Selection(examples, rows := np.flatnonzero(present), labels[rows])

    def report_unlabelled(self, column: Column, rows: Indices) -> None:
        """Tell of rows without a label, or refuse a file that has no others."""
        if len(rows) == len(column.lines):
            raise refuse(str(column.path), "No example has a label.")
        self.notices.append(
            f"{column.path.name}: skipped {counted(len(rows), 'example')} without a label, "
            f"the first at {column.where(int(rows[0]))}."
        )

    def hold_out(
        self, whole: Selection[E], label: LabelEncoder | None, shares: Shares
    ) -> dict[str, Selection[E]]:
        """Divide `data.path` into splits."""
        strata = label.strata(whole.labels) if label and whole.labels is not None else None
        if strata is None:
            strata = np.zeros(len(whole.rows), np.int64)
        return hold_out(self.spec, whole, strata, shares)

    def find_more_problems(self, found: Mapping[str, E], problems: Problems) -> None:
        """Add the faults of the inputs, once it is known that the data is refused anyway."""
        return

    def preview(self, splits: Mapping[str, Selection[E]]) -> None:
        """Look at the inputs for the first time. Copies may yet change the splits."""
        return

    def compared(self, chosen: Selection[E], features: F | None) -> Iterator[Values]:
        """The columns in which copies are equal. With none, no copy is looked for."""
        return iter(())

    def chances(self, whole: Selection[E]) -> Iterable[Floats] | None:
        """For each column, how likely a new example is to repeat each value. None for pictures."""
        return None

    def find_copies(self, whole: Selection[E], train: Selection[E]) -> Indices | None:
        """Number the copies, if they must stay in one split. `train` was drawn without them."""
        copies = number_copies(self.compared(whole, None), len(whole.rows))
        real = self.fitted or (
            has_copies(copies) and not repeat_by_chance(copies, self.chances(whole))
        )
        return copies if real else None

    @abstractmethod
    def fit(self, train: Selection[E]) -> F:
        """Fit the features to the training split."""

    @abstractmethod
    def encode(
        self, chosen: Selection[E], key: str, features: F, label: LabelEncoder | None
    ) -> tuple[Source, str]:
        """Make a split's source, with the fields of `label_fields`, and a hash of its examples."""

    def count_classes(self, train: Selection[E], source: Source, label: LabelEncoder) -> list[int]:
        """The `Target.counts` of the training split, of which `source` was made."""
        return label.count(source)

    def check_drift(self, chosen: Selection[E], source: Source, features: F) -> None:
        """Refuse later inputs that are unlike the training inputs, unless that is allowed."""
        return

    def label_place(self, examples: E) -> str:
        """Names the labels in a refusal."""
        return f"The labels of {examples.path}"

    def explain_change(self, changed: list[str], found: Mapping[str, E]) -> Iterator[Problem]:
        """Word the refusal of a resume, given the keys of the splits that differ."""
        sets = " and ".join(SPLIT_NAMES[key] for key in changed)
        what = f"The {sets} examples differ from those that"
        yield changed_data(changed[0], what, "the same files, data.valid and data.test")

    @abstractmethod
    def open_rows(self, path: Path, key: str, features: F) -> InputRows:
        """Read and check examples to predict."""

    def close(self) -> None:
        """Free what only reading needed. The sources stay valid."""
        return

    # What the steps share.

    @property
    def label_names(self) -> list[str]:
        """The columns of the label: a trained model's, or else those of the config."""
        if self.fitted:
            return self.fitted.label.column_names if self.fitted.label else []
        label = getattr(self.spec, "label", None)
        return [label] if isinstance(label, str) else label or []

    @property
    def other_roles(self) -> dict[str, str]:
        """By config key, the columns that are named for a split or a weight."""
        spec = self.spec
        names = {"data.group": spec.group, "data.time": spec.time, "data.weight": spec.weight}
        return {key: name for key, name in names.items() if name}

    def refuse_label_in_other_role(self, is_label: Callable[[str], bool]) -> None:
        spec, problems = self.spec, Problems()
        if spec.group and is_label(spec.group):
            problems.add("data.group", "It is the label: held-out classes would never be learnt.")
        if spec.weight and is_label(spec.weight):
            problems.add("data.weight", "It is the label. Give the weights a column of their own.")
        problems.raise_if_any()

    def file_rules(self, key: str) -> FileRules:
        rules = self.fitted.file_rules if self.fitted else CURRENT_RULES
        return rules if key in SPLIT_NAMES else rules.for_later_files()

    def read_table(self, path: Path, key: str, expected: Collection[str]) -> TableExamples:
        """Read a table. `expected` are column names, which help to find its header."""
        spec = self.spec
        assert isinstance(spec, ReadingSpec)
        if (records := self.context.records) is not None:
            table = read_records(records, path, key, self.notices)
        else:
            table = read_table(path, key, expected, self.notices, spec, self.file_rules(key))
        table = table.with_missing(getattr(spec, "missing", []))
        return TableExamples(
            table, CellReader(table, spec.decimal, spec.date_order, spec.time_zone)
        )

    def refuse_cell_keys(self) -> None:
        """Refuse the keys for a table's cells, where the data has none."""
        for name in _CELL_KEYS:
            if getattr(self.spec, name) != ReadingSpec.model_fields[name].default:
                raise refuse(
                    f"data.{name}", "It is for the cells of a table, and data.path is none."
                )


AnyReader = DataReader[BaseDataSpec, Any, Any]
NO_LABEL = "there is no data.label"


def label_fields(chosen: Selection[E], label: LabelEncoder | None) -> Arrays:
    """The fields of a split besides its inputs: the target and the weight, where it has them."""
    fields = {}
    if label and chosen.labels is not None:
        fields[TARGET] = label.encode(chosen.labels)
    return fields if chosen.weights is None else fields | {WEIGHT: chosen.weights}


def hashed_source(
    inputs: HashedArray, chosen: Selection[E], label: LabelEncoder | None
) -> tuple[Source, str]:
    """The result of `DataReader.encode`, for inputs that the cache has hashed."""
    arrays = {INPUTS: inputs.array, **label_fields(chosen, label)}
    targets = arrays[TARGET].tobytes() if TARGET in arrays else b""
    return ArraySource(arrays, chosen.origins), hashlib.sha256(
        inputs.digest.encode() + targets
    ).hexdigest()


def content_digest(shape: tuple[int, ...], inputs: Iterable[NDArray[Any]], fields: Arrays) -> str:
    """Hash blocks of inputs and the target: what the model sees, however the file was saved."""
    content = hashlib.sha256(repr(shape).encode())
    for array in chain(inputs, [fields[TARGET]] if TARGET in fields else []):
        content.update(np.ascontiguousarray(array).data)
    return content.hexdigest()


def changed_data(key: str, what: str, original: str) -> Problem:
    """The refusal of a resume on other data."""
    return Problem(key, f"{what} the run began with. Go back to {original}, or use a new run_dir.")


def changed_text(changed: list[str]) -> Iterator[Problem]:
    """Say which splits of a text have changed since the run began."""
    # What is held out of another text is bound to differ.
    for key in [TRAIN] if TRAIN in changed else changed:
        yield changed_data(key, "This gives other text than", "it")

"""`data=table`: an example in each row, with an encoder for each column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from trainer.data.cells import Column, Indices, Table, raise_shortened, shortened
from trainer.data.columns.base import Fitting, LabelEncoder
from trainer.data.columns.equal_rows import ComparedRows, compared_columns
from trainer.data.columns.kinds import fit_encoders
from trainer.data.columns.label_inference import infer_table_label
from trainer.data.columns.leaks import find_leaks, rows_to_search
from trainer.data.columns.matrix import Matrix
from trainer.data.columns.table import TableFeatures
from trainer.data.copies import Values, first_of_each, has_copies, repeat_by_chance
from trainer.data.examples import LabelCells, Selection, TableExamples
from trainer.data.formats.other_tasks import refuse_generation
from trainer.data.formats.tables.parts import find_parts
from trainer.data.readers.base import (
    NO_LABEL,
    DataReader,
    ReadContext,
    changed_data,
    content_digest,
    label_fields,
)
from trainer.data.sources import Source
from trainer.data.sources.arrays import ArraySource, InputRows
from trainer.data.splits import TEST, TRAIN, VALID
from trainer.data.statistics.drift import refuse_drift
from trainer.errors import InputError, Problem, Problems, did_you_mean, refuse
from trainer.schema.data import TableSpec
from trainer.schema.data.reading import DecimalMark
from trainer.schema.data.table import ColumnKind
from trainer.signature import INPUTS, TARGET
from trainer.wording import counted, listing, quoted


@dataclass(frozen=True)
class _Roles:
    """What the config says of the columns of `data.path`."""

    labels: list[Column]
    """Empty if any of them was not found."""
    inputs: list[Column]
    kinds: dict[str, ColumnKind]
    time: Column | None
    faults: list[Problem]


class TableReader(DataReader[TableSpec, TableExamples, TableFeatures]):
    """Reads tables. `data.path` sets the columns, and the decimal mark, of every other file."""

    def __init__(self, spec: TableSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._features = cast(TableFeatures, self.fitted.features) if self.fitted else None
        self._training: TableExamples | None = None
        self._trial: tuple[Selection[TableExamples], TableFeatures, list[str]] | None = None
        self._compared: dict[str, str] = {}
        self._matrices: dict[TableExamples, tuple[Matrix, str]] = {}
        self._checked: set[TableExamples] = set()

    def read(self, path: Path, key: str) -> dict[str, TableExamples]:
        if self._training:
            _refuse_overlap(self._training.table, path, key)
        examples = self.read_table(path, key, self.label_names)
        # A file whose numbers do not show their decimal mark has the training file's.
        if self._features:
            examples.reader = examples.reader.following(self._features.decimal)
        elif self._training:
            examples.reader = examples.reader.following(self._decimal)
        if key == TRAIN:
            self._training, request = examples, self.context.request
            if not self.fitted and (request.required or self.spec.label):
                refuse_generation(examples.table, self.label_names, request.kind)
        return {TRAIN: examples}

    def label_cells(self, examples: TableExamples) -> LabelCells:
        table, problems, columns = examples.table, Problems(), []
        for name in self._label_names:
            if column := self._find_label(table, name):
                columns.append(column)
            else:
                hint = did_you_mean(name, set(table.columns) - self._not_labels)
                problems.add(
                    str(table.path), f"The label, column {quoted(name)}, is missing.{hint}"
                )
        problems.raise_if_any()
        return LabelCells(columns, examples.reader)

    def fit_label(self, examples: TableExamples) -> tuple[LabelEncoder | None, str]:
        request, roles = self.context.request, self._roles
        problems = Problems()
        problems.found += roles.faults
        found: tuple[LabelEncoder | None, str] = None, NO_LABEL
        if roles.labels:
            with problems.collect():
                cells = LabelCells(roles.labels, examples.reader)
                found = infer_table_label(cells, request, roles.kinds, roles.inputs, self.notices)
        problems.raise_if_any()
        return found

    def report_unlabelled(self, column: Column, rows: Indices) -> None:
        if len(rows) == len(column.lines):
            raise refuse(str(column.path), f"No row has a label in column {quoted(column.name)}.")
        spellings = sorted(text or "empty" for text in column.cells.take(rows).unique().to_pylist())
        self.notices.append(
            f"{column.path.name}: skipped {counted(len(rows), 'row')} without a label "
            f"({listing(spellings)}), the first on {column.where(int(rows[0]))}."
        )

    def find_more_problems(self, found: Mapping[str, TableExamples], problems: Problems) -> None:
        with problems.collect():
            features = self._features or self._fit(
                np.arange(len(found[TRAIN])), self._roles.inputs, []
            )
            for examples in (each for key, each in found.items() if key != TRAIN):
                with problems.collect():
                    Matrix(features, examples.table, examples.reader, [])

    def compared(
        self, chosen: Selection[TableExamples], features: TableFeatures | None
    ) -> Iterator[Values]:
        assert features is not None  # only a fit tells which columns are inputs
        return _compared_rows(chosen, features).columns(compared_columns(features.encoders))

    def find_copies(
        self, whole: Selection[TableExamples], train: Selection[TableExamples]
    ) -> Indices | None:
        if self._features:
            return _compared_rows(whole, self._features).number_copies(self._features.compared)
        notices: list[str] = []
        features = self._fit(train.rows, self._roles.inputs, notices)
        self._trial = train, features, notices
        rows = _compared_rows(whole, features)
        copies = rows.number_copies(compared := compared_columns(features.encoders))
        if not has_copies(copies) or repeat_by_chance(copies):
            return None
        # Repeated sentences and identifiers pass for categories, until the copies are gone.
        inputs = [column for column in self._roles.inputs if column.name in compared]
        try:
            distinct = self._fit(whole.rows[first_of_each(copies)], inputs, [])
        except InputError:  # nothing but names: they are categories after all
            return None
        copies = rows.number_copies(compared := compared_columns(distinct.encoders))
        if rows.repeat_by_chance(copies, compared):
            return None
        self._compared = compared
        return copies

    def fit(self, train: Selection[TableExamples]) -> TableFeatures:
        if self._trial and self._trial[0] is train:
            self.notices += self._trial[2]
            return self._trial[1]
        rows = train.rows if train.copies is None else train.rows[first_of_each(train.copies)]
        return self._fit(rows, self._roles.inputs, self.notices)

    def encode(
        self,
        chosen: Selection[TableExamples],
        key: str,
        features: TableFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        matrix, of_file = self._matrix(chosen.whole or chosen, features, label)
        inputs, fields = matrix.store(chosen.rows, of_file), label_fields(chosen, label)
        if key == TRAIN and label and not self.fitted:
            sample = rows_to_search(np.arange(len(inputs)), matrix.width)
            leaks = (
                leak
                for labelled, targets in label.separate(fields[TARGET][sample])
                for leak in find_leaks(features, inputs[sample[labelled]], targets)
            )
            self.notices += shortened(list(dict.fromkeys(leaks)))
        # The digest of `data.path` covers the rows that are held out of it too.
        part = key != TRAIN and chosen.whole is not None
        digest = content_digest(inputs.shape, [inputs], fields) if part else of_file
        source = ArraySource({INPUTS: inputs, **fields}, chosen.origins)
        source.files = chosen.examples.files(chosen.rows)
        return source, digest

    def check_drift(
        self, chosen: Selection[TableExamples], source: Source, features: TableFeatures
    ) -> None:
        if chosen.examples not in self._checked:
            self._checked.add(chosen.examples)
            self._check_columns(chosen.examples, features)

    def label_place(self, examples: TableExamples) -> str:
        return f"{examples.path}, column {quoted(self.label_cells(examples).column.name)}"

    def explain_change(
        self, changed: list[str], found: Mapping[str, TableExamples]
    ) -> Iterator[Problem]:
        if self.fitted and self.fitted.folds and TEST in changed:
            changed = [key for key in changed if key != VALID]  # the folds are what the test leaves
        for key in changed:
            if key in found:
                what = f"The contents of {found[key].path} differ from the data that"
                yield changed_data(key, what, "them")
            elif TRAIN not in changed:  # a fraction of other rows is bound to differ
                yield changed_data(key, "This holds out other rows than those that", "them")

    def open_rows(self, path: Path, key: str, features: TableFeatures) -> InputRows:
        examples = self.read_table(path, key, features.names)
        examples.reader, table = examples.reader.following(features.decimal), examples.table
        matrix, numbers = (
            Matrix(features, table, examples.reader, self.notices),
            np.arange(len(table)),
        )
        self._check_columns(examples, features)
        labels = (self._find_label(table, name) for name in self._label_names)
        carried = examples.text_of([*features.locate(table), *labels])
        # They are not cached, as they are used once.
        return InputRows(
            features.fields, lambda rows: {INPUTS: matrix.take(numbers[rows])}, table.lines, carried
        )

    def _fit(self, rows: Indices, inputs: Sequence[Column], notices: list[str]) -> TableFeatures:
        assert self._training is not None
        table, roles = self._training.table, self._roles
        side = None if self.spec.image_size == "auto" else self.spec.image_size
        fitting = Fitting(self._training.reader, rows, self.spec.normalize, roles.time, side)
        fitting.embeds, earlier = self.context.embeds, self.context.earlier
        if earlier and isinstance(earlier.features, TableFeatures):
            embedded = (each for each in earlier.features.encoders if each.type == "embedding")
            fitting.embedded = [table.find(each.column) for each in embedded]
        encoders, identifiers = fit_encoders(table, inputs, roles.kinds, fitting)
        notices += shortened(fitting.remarks)
        used = {*self._label_names, *(encoder.column for encoder in encoders)}
        return TableFeatures(
            encoders=encoders,
            unused=[name for name in table.columns if name not in used],
            identifiers=identifiers,
            decimal=self._decimal,
            compared=self._compared,
        )

    def _matrix(
        self, whole: Selection[TableExamples], features: TableFeatures, label: LabelEncoder | None
    ) -> tuple[Matrix, str]:
        """The inputs of a file, and the digest of all its examples."""
        if (examples := whole.examples) not in self._matrices:
            matrix = Matrix(features, examples.table, examples.reader, self.notices)
            shape, fields = (len(whole.rows), matrix.width), label_fields(whole, label)
            self._matrices[examples] = (
                matrix,
                content_digest(shape, matrix.blocks(whole.rows), fields),
            )
        return self._matrices[examples]

    def _check_columns(self, examples: TableExamples, features: TableFeatures) -> None:
        table, problems, series = examples.table, Problems(), self.spec.time is not None
        remarks: list[str] = []
        for encoder, column in zip(features.encoders, features.locate(table), strict=True):
            with problems.collect():
                subject = f"{table.path}, column {quoted(column.name)}"
                mismatch = encoder.mismatch(column, examples.reader, series)
                refuse_drift(subject, mismatch, self.spec.allow_drift, remarks)
        raise_shortened(problems, table)
        self.notices += shortened(remarks)

    def _find_label(self, table: Table, name: str) -> Column | None:
        column = table.find(name)
        # An input `x` must not pass for an absent label `X`.
        return None if column is None or column.name in self._not_labels else column

    @cached_property
    def _label_names(self) -> list[str]:
        """The label's columns, as the training file spells them."""
        return self.label_names if self.fitted else [column.name for column in self._roles.labels]

    @cached_property
    def _not_labels(self) -> set[str]:
        """The training file's other columns."""
        if self._features:
            return {*self._features.names, *self._features.unused}
        assert self._training is not None
        return set(self._training.table.columns) - set(self._label_names)

    @cached_property
    def _decimal(self) -> DecimalMark | None:
        assert self._training is not None
        return self._training.reader.shown_mark()

    @cached_property
    def _roles(self) -> _Roles:
        assert self._training is not None
        spec, table, wanted, problems = (
            self.spec,
            self._training.table,
            self.label_names,
            Problems(),
        )

        def named(name: str | None, key: str) -> Column | None:
            with problems.collect():
                return table.named(name, key) if name else None
            return None

        if not wanted and self.context.request.required:
            columns = listing(list(table.columns), most=30)
            problems.add(
                "data.label", f"Name the column to predict. {table.path.name} has: {columns}"
            )
        found = [column for name in wanted if (column := named(name, "data.label"))]
        labels = {column.name for column in found}
        if len(labels) < len(found):
            problems.add("data.label", "A column is listed twice.")
        ignored = {column.name for name in spec.ignore if (column := named(name, "data.ignore"))}
        kinds = {
            column.name: kind
            for name, kind in spec.columns.items()
            if (column := named(name, f"data.columns.{name}"))
        }
        for name in sorted(ignored & labels):
            problems.add("data.ignore", f"{quoted(name)} is the label, so it cannot be ignored.")
        for name in sorted(ignored & kinds.keys()):
            problems.add(f"data.columns.{name}", "The column is also in data.ignore. Choose one.")
        with problems.collect():
            self.refuse_label_in_other_role(lambda name: any(table.find(name) is c for c in found))
        time = named(spec.time, "data.time")
        if weight := named(spec.weight, "data.weight"):
            ignored.add(weight.name)
            if weight.name in kinds:
                problems.add(f"data.columns.{weight.name}", "It is data.weight, and so no input.")
        if group := named(spec.group, "data.group"):
            kinds.setdefault(group.name, "identifier")  # no held-out group is seen in training
        ignored |= labels
        inputs = [column for column in table.columns.values() if column.name not in ignored]
        return _Roles(
            found if len(labels) == len(wanted) else [], inputs, kinds, time, problems.found
        )


open_reader = TableReader


def _compared_rows(chosen: Selection[TableExamples], features: TableFeatures) -> ComparedRows:
    return ComparedRows(
        chosen.examples.table, chosen.examples.reader, chosen.rows, features.encoders
    )


def _refuse_overlap(training: Table, path: Path, key: str) -> None:
    """Refuse a held-out file that `data.path` matches, as `*.csv` matches test.csv."""
    parts = {part.path.resolve() for part in training.any_column.parts}
    if shared := [file.name for file in find_parts(path, key) if file.resolve() in parts]:
        raise refuse(key, f"data.path matches {listing(shared)} too, so it would be trained on.")

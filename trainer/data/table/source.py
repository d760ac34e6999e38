"""`data.type=table`: from the config to the splits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from trainer.data.copies import (
    Values,
    count_seen,
    describe_copies,
    first_of_each,
    has_copies,
    repeat_by_chance,
)
from trainer.data.dataset import Dataset, Split
from trainer.data.labels import ClassLabel, NumberLabel, infer_label
from trainer.data.parts import TEST, TRAIN, VALID
from trainer.data.preprocessing import Preprocessing
from trainer.data.split import Parts
from trainer.data.table.cells import Indices, Table
from trainer.data.table.copies import Rows, compared_columns
from trainer.data.table.dates import CellReader
from trainer.data.table.examples import (
    Examples,
    TableLabel,
    check_drift,
    encode_examples,
    fitted_parts,
    label_names,
    open_table,
    read_examples,
    read_inputs,
    read_targets,
)
from trainer.data.table.features import TableFeatures
from trainer.data.table.holdout import hold_out, splits_at_random
from trainer.data.table.kinds import fit_encoders
from trainer.data.table.leaks import find_leaks, rows_to_search
from trainer.data.table.multilabel import (
    fit_multilabel,
    holds_lists,
    refuse_tags,
    remark_on_joined_classes,
)
from trainer.data.table.parts import find_parts
from trainer.data.table.remarks import the_first
from trainer.data.table.roles import Roles, assign_roles, wanted_labels
from trainer.data.unchanged import check_unchanged, other_rows
from trainer.data.unsupported import refuse_generation
from trainer.errors import InputError, Problems, refuse
from trainer.schema.data.table import TableSpec
from trainer.wording import listing, quoted

__all__ = ["prepare", "read_examples", "read_inputs"]

_Tables = dict[str, tuple[Table, CellReader]]


@dataclass(frozen=True)
class _Fit:
    features: TableFeatures
    label: TableLabel
    reason: str
    labelled: Indices
    parts: Parts
    notices: list[str]
    compared: dict[str, str] = field(default_factory=dict)
    """Empty unless copies are kept together."""


def prepare(spec: TableSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []
    problems = Problems()
    expected = label_names(fitted_parts(fitted)[1]) if fitted else wanted_labels(spec)
    tables = _open_tables(spec, expected, problems, notices)
    if fitted:
        (features, label), reason = fitted_parts(fitted), fitted.task_reason
        compared = fitted.compared_columns
        if task_type not in ("auto", label.type):
            problems.add("task.type", f"The run's task is {label.type}, and cannot change.")
    elif TRAIN in tables:
        with problems.collect():
            fit = _fit_around_copies(spec, task_type, *tables[TRAIN])
            features, label, reason = fit.features, fit.label, fit.reason
            parts, compared = fit.parts, fit.compared
            notices += fit.notices
    problems.raise_if_any()

    examples: dict[str, Examples] = {}
    resumed = bool(fitted and fitted.digests)
    for key, (table, reader) in tables.items():
        before = len(problems.found)
        with problems.collect():
            examples[key] = encode_examples(table, reader, features, label, notices)
            # A warm start's training file is later data too, for the scales that it takes over.
            if (fitted or key != TRAIN) and not resumed:
                check_drift(spec, table, reader, features, label, notices)
        if resumed and len(problems.found) > before:
            problems.add(key, f"{table.path} is not the data that the run began with.")
    problems.raise_if_any()

    whole = examples.pop(TRAIN)
    if fitted:
        labelled = Rows(*tables[TRAIN], whole.rows, features.encoders)
        copies = labelled.number_copies(compared) if compared else None
        parts = hold_out(spec, *tables[TRAIN], whole.rows, whole.targets, copies)
    train, *held_out = parts
    splits: dict[str, Split] = {key: other.take() for key, other in examples.items()}
    chosen = {key: (tables[key], other.rows) for key, other in examples.items()}
    for key, rows in zip((VALID, TEST), held_out, strict=True):
        if len(rows):
            splits[key] = whole.take(rows)
            if not splits_at_random(spec):
                chosen[key] = tables[TRAIN], whole.rows[rows]
    digests = {TRAIN: whole.digest} | {key: split.digest() for key, split in splits.items()}
    if fitted:
        files = {key: table.path for key, (table, _) in tables.items()}
        fitted = check_unchanged(fitted, digests, partial(other_rows, files))
    else:
        sample = rows_to_search(train, whole.matrix.width)
        leaks = find_leaks(features, whole.matrix.take(whole.rows[sample]), whole.targets[sample])
        notices += the_first(list(leaks))
    preprocessing = fitted or Preprocessing(
        features=features,
        label=label,
        task_reason=reason,
        digests=digests,
        examples=len(train),
        copies_together=bool(compared),
        compared_columns=compared,
    )
    sets = {TRAIN: (tables[TRAIN], whole.rows[train]), **chosen}
    seen = count_seen(
        {key: _inputs(opened, rows, features) for key, (opened, rows) in sets.items()}, notices
    )
    return Dataset(
        whole.take(train), splits.get(VALID), splits.get(TEST), preprocessing, notices, seen
    )


def _inputs(
    opened: tuple[Table, CellReader], rows: Indices, features: TableFeatures
) -> Iterator[Values]:
    table, reader = opened
    own = Rows(table, reader.following(features.decimal), rows, features.encoders)
    return own.columns(compared_columns(features.encoders))


def _open_tables(
    spec: TableSpec, expected: list[str], problems: Problems, notices: list[str]
) -> _Tables:
    if spec.path is None:
        problems.add(TRAIN, "No data is given. Set data.path=FILE and data.label=COLUMN.")
    tables: _Tables = {}
    for key, source in {TRAIN: spec.path, VALID: spec.valid, TEST: spec.test}.items():
        if isinstance(source, str):
            with problems.collect():
                if key != TRAIN and TRAIN in tables:
                    _refuse_overlap(tables[TRAIN][0], Path(source), key)
                tables[key] = open_table(spec, Path(source), key, expected, notices)
    return tables


def _refuse_overlap(training: Table, path: Path, key: str) -> None:
    """`data.path=*.csv` easily catches test.csv too."""
    parts = {part.path.resolve() for part in training.any_column.parts}
    if shared := [file.name for file in find_parts(path, key) if file.resolve() in parts]:
        raise refuse(key, f"data.path matches {listing(shared)} too, so it would be trained on.")


def _fit_around_copies(spec: TableSpec, task_type: str, table: Table, reader: CellReader) -> _Fit:
    """Only a fit tells which columns are inputs, so a table with copies is fitted again."""
    plain = _fit(spec, task_type, table, reader, None)
    if not splits_at_random(spec):
        return plain
    rows = Rows(table, reader, plain.labelled, plain.features.encoders)
    copies = rows.number_copies(compared := compared_columns(plain.features.encoders))
    if not has_copies(copies) or repeat_by_chance(copies):
        return plain
    # Sentences and identifiers that are repeated pass for categories, until the copies are gone.
    roles, distinct = assign_roles(spec, table, Problems()), rows.rows[first_of_each(copies)]
    try:
        encoders, _ = fit_encoders(
            table,
            [column for column in roles.inputs if column.name in compared],
            reader,
            rows=distinct,
            kinds=roles.kinds,
            normalize=spec.normalize,
            notices=[],
        )
    except InputError:  # nothing but names: they are categories after all
        return plain
    copies = rows.number_copies(compared := compared_columns(encoders))
    if rows.repeat_by_chance(copies, compared):
        return plain
    fit = _fit(spec, task_type, table, reader, copies)
    return replace(fit, notices=[*fit.notices, describe_copies(copies)], compared=compared)


def _fit(
    spec: TableSpec, task_type: str, table: Table, reader: CellReader, copies: Indices | None
) -> _Fit:
    refuse_generation(table, wanted_labels(spec), task_type)
    problems = Problems()
    notices: list[str] = []
    roles = assign_roles(spec, table, problems)
    # Without a sound label there is no split, but the other columns' faults can still be told.
    rows = np.arange(len(table))
    if roles.labels:
        with problems.collect():
            label, reason = _fit_label(roles, reader, task_type, notices)
            labelled, targets = read_targets(label, roles.labels, reader)
            parts = hold_out(spec, table, reader, labelled, targets, copies)
            rows = labelled[parts[0]]
            if isinstance(label, NumberLabel):
                label = label.scaled_to(label.read(roles.labels[0], reader)[rows])
            elif isinstance(label, ClassLabel):
                sizes = np.bincount(targets[parts[0]], minlength=len(label.classes))
                if absent := [label.classes[at] for at in np.flatnonzero(sizes == 0)]:
                    notices.append(f"The split leaves no training row of: {listing(absent)}.")
            if copies is not None:
                rows = rows[first_of_each(copies[parts[0]])]
    with problems.collect():
        encoders, identifiers = fit_encoders(
            table,
            roles.inputs,
            reader,
            rows=rows,
            kinds=roles.kinds,
            normalize=spec.normalize,
            notices=notices,
            time=roles.time,
        )
    problems.raise_if_any()
    used = {*label_names(label), *(encoder.column for encoder in encoders)}
    unused = [name for name in table.columns if name not in used]
    features = TableFeatures(
        encoders=encoders, unused=unused, identifiers=identifiers, decimal=reader.shown_mark()
    )
    return _Fit(features, label, reason, labelled, parts, notices)


def _fit_label(
    roles: Roles, reader: CellReader, task_type: str, notices: list[str]
) -> tuple[TableLabel, str]:
    column, *more = roles.labels
    kind = roles.kinds.get(column.name)
    if task_type == "auto" and not (kind or more):
        refuse_tags(column, roles.inputs)
    if task_type == "multilabel":
        reason = "set by task.type"
    elif more and task_type != "auto":
        raise refuse("data.label", f"{task_type} has one label. Several columns are multilabel.")
    elif more:
        reason = "data.label names several columns"
    elif task_type == "auto" and kind is None and holds_lists(column):
        reason = f"{quoted(column.name)} holds lists"
    else:
        label, reason = infer_label(column, reader, task_type, kind, notices, of_table=True)
        if task_type == "auto" and isinstance(label, ClassLabel):
            notices += remark_on_joined_classes(label)
        return label, reason
    for column in roles.labels:
        if column.name in roles.kinds:
            raise refuse(f"data.columns.{column.name}", "A multilabel column takes no kind.")
    return fit_multilabel(roles.labels, notices), reason

"""A table with a text and a label in each row."""

from pathlib import Path
from typing import cast

import numpy as np
import pyarrow.compute as pc

from trainer.data.dataset import Dataset, Split
from trainer.data.labels import ClassLabel, Label, NumberLabel, infer_label
from trainer.data.preprocessing import Preprocessing
from trainer.data.spelling import counted, listing, quoted
from trainer.data.split import split_rows
from trainer.data.table.cells import Column, Indices, Table
from trainer.data.table.delimited import read_table
from trainer.data.table.numbers import NumberReader
from trainer.data.text.choice import make_tokenizer
from trainer.data.text.features import TextFeatures, bucket_lengths
from trainer.data.text.tokenizers import Tokens
from trainer.data.text.unchanged import PATH, TEST, VALID, check_unchanged
from trainer.errors import Problems, did_you_mean, refuse
from trainer.spec.data import DataSpec, TextSpec

MAX_TOKENS = 2**29


def prepare(spec: TextSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []
    problems, tables = Problems(), {}
    for key, source in {PATH: spec.path, VALID: spec.valid, TEST: spec.test}.items():
        if isinstance(source, str):
            with problems.collect():
                tables[key] = read_table(Path(source), key, [str(spec.label)], notices)
    problems.raise_if_any()
    if fitted:
        features, label = cast(TextFeatures, fitted.features), cast(Label, fitted.label)
    else:
        features, label, reason = _fit(spec, task_type, tables[PATH], notices)

    examples = {}
    for key, table in tables.items():
        with problems.collect():
            examples[key] = _examples(table, features, label, notices)
    problems.raise_if_any()
    train, *held_out = _split(spec, label, examples[PATH].targets)
    for key, rows in zip((VALID, TEST), held_out, strict=True):
        if len(rows):
            examples[key] = examples[PATH].take(rows)
    digests = {key: split.digest() for key, split in examples.items()}
    if fitted:
        check_unchanged(fitted.digests, digests)
    preprocessing = fitted or Preprocessing(
        features=features, label=label, task_reason=reason, digests=digests, examples=len(train)
    )
    valid, test = examples.get(VALID), examples.get(TEST)
    return Dataset(examples[PATH].take(train), valid, test, preprocessing, notices)


def read_examples(path: Path, key: str, fitted: Preprocessing, notices: list[str]) -> Split:
    features, label = cast(TextFeatures, fitted.features), cast(Label, fitted.label)
    return _examples(read_table(path, key, [label.column], notices), features, label, notices)


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[Tokens, dict[str, list[str]]]:
    """Every row's tokens, and all columns but the label: a prediction stands beside its text."""
    features, label = cast(TextFeatures, fitted.features), cast(Label, fitted.label)
    table = read_table(path, key, [str(features.column)], notices)
    texts = _column(table, str(features.column), "The texts")
    answer = table.find(label.column)
    carried = [c for c in table.columns.values() if c is texts or c is not answer]
    return _tokens(texts, features, notices), {c.name: c.cells.to_pylist() for c in carried}


def _fit(
    spec: TextSpec, task_type: str, table: Table, notices: list[str]
) -> tuple[TextFeatures, Label, str]:
    problems, numbers = Problems(), NumberReader(table, "auto")
    answers = None
    with problems.collect():
        answers = table.named(str(spec.label), "data.label")
        label, reason = infer_label(answers, numbers, task_type, None, notices)
        labels = label.read(answers, numbers)
        labelled = np.flatnonzero(~np.isnan(labels))
        rows = labelled[_split(spec, label, labels[labelled])[0]]
        if isinstance(label, NumberLabel):
            label = label.scaled_to(labels[rows])
    with problems.collect():
        column = _text_column(spec, table, answers, notices)
    problems.raise_if_any()

    texts = column.cells.take(rows).to_pylist()
    if not any(texts):
        raise refuse("data.text", f"Column {quoted(column.name)} is empty in the training rows.")
    tokenizer = make_tokenizer(spec, texts)
    sizes = [len(tokens) for tokens, _ in tokenizer.encode_each(texts, spec.context)]
    lengths = bucket_lengths(sizes, spec.context)
    return TextFeatures(tokenizer=tokenizer, lengths=lengths, column=column.name), label, reason


def _text_column(spec: TextSpec, table: Table, label: Column | None, notices: list[str]) -> Column:
    if spec.text is not None:
        if (column := table.named(spec.text, "data.text")) is label:
            raise refuse("data.text", "It is the label too. Name the column of the texts.")
        return column
    others = [column for column in table.columns.values() if column is not label]
    if not others:
        raise refuse(PATH, f"{table.path.name} has no column of texts, besides the label.")
    column = max(others, key=lambda column: pc.sum(pc.utf8_length(column.cells)).as_py())
    if len(others) > 1:
        notices.append(
            f"The model reads column {quoted(column.name)} only; data.text sets another."
        )
    return column


def _split(spec: TextSpec, label: Label, targets: np.ndarray) -> tuple[Indices, Indices, Indices]:
    strata = targets if isinstance(label, ClassLabel) else np.zeros(len(targets))
    valid, test = (0.0 if isinstance(part, str) else part for part in (spec.valid, spec.test))
    return split_rows(strata.astype(np.int64), valid, test, spec.split_seed)


def _examples(table: Table, features: TextFeatures, label: Label, notices: list[str]) -> Split:
    problems = Problems()
    with problems.collect():
        labels = label.read(_column(table, label.column, "The labels"), NumberReader(table, "auto"))
    with problems.collect():
        inputs = _tokens(_column(table, str(features.column), "The texts"), features, notices)
    problems.raise_if_any()
    rows = np.flatnonzero(~np.isnan(labels))
    if not len(rows):
        raise refuse(str(table.path), f"No row has a label in column {quoted(label.column)}.")
    if skipped := len(table) - len(rows):
        notices.append(f"{table.path.name}: skipped {counted(skipped, 'row')} without a label.")
    inputs = inputs[rows]
    return Split(
        inputs, label.targets(labels[rows]), table.lines[rows], features.buckets_of(inputs)
    )


def _column(table: Table, name: str, content: str) -> Column:
    if (column := table.find(name)) is None:
        raise refuse(
            str(table.path),
            f"{content}, column {quoted(name)}, are missing.{did_you_mean(name, table.columns)}"
            f"\nIts columns: {listing(list(table.columns), most=30)}",
        )
    return column


def _tokens(column: Column, features: TextFeatures, notices: list[str]) -> Tokens:
    texts, length = column.cells.to_pylist(), features.inputs.length
    if len(texts) * length > MAX_TOKENS:
        raise refuse(
            str(column.path),
            f"{len(texts):,} rows of {length:,} tokens are more than the limit of {MAX_TOKENS:,}. "
            "Use fewer rows, or a smaller data.context.",
        )
    inputs, cut = features.encode_padded(texts)
    if cut:
        notices.append(f"{column.path.name}: cut {counted(cut, 'text')} to {length:,} tokens.")
    if empty := texts.count(""):
        notices.append(f"{column.path.name} has {counted(empty, 'row')} with an empty text.")
    return inputs

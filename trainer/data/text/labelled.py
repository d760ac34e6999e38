"""A table with a text and a label in each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import pyarrow.compute as pc

from trainer.data.answers import Answers, AnyLabel
from trainer.data.copies import Values, comparable_texts
from trainer.data.dataset import Dataset, Split
from trainer.data.labelled import Portion, divide, label_of, labelled
from trainer.data.memory import check_memory
from trainer.data.parts import TRAIN
from trainer.data.preprocessing import Preprocessing
from trainer.data.table.cells import Column, Table
from trainer.data.table.multilabel import MultiLabel
from trainer.data.table.numbers import NumberReader
from trainer.data.table.reading import read_table
from trainer.data.text.choice import make_tokenizer
from trainer.data.text.features import TextFeatures, bucket_lengths
from trainer.data.text.tokenizers import Tokens
from trainer.data.unchanged import other_text
from trainer.data.unsupported import refuse_generation
from trainer.errors import Problems, did_you_mean, refuse
from trainer.schema.data import DataSpec, TextSpec
from trainer.schema.data.parted import PartedDataSpec
from trainer.wording import counted, listing, quoted

MAX_TOKENS = 2**29
_MEMORY_PER_TOKEN = 5


@dataclass(frozen=True)
class _Rows:
    table: Table
    texts: Column
    answers: Column

    @property
    def path(self) -> Path:
        return self.table.path

    def labels(self) -> Answers:
        return Answers(self.answers, NumberReader(self.table, "auto"))


def prepare(spec: TextSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []
    names = _fitted_names(fitted) if fitted else None

    def find(path: Path, key: str) -> dict[str, _Rows]:
        nonlocal names
        if names:
            return {TRAIN: _read(spec, path, key, *names, notices)}
        table = read_table(path, key, [str(spec.label)], notices, spec)
        refuse_generation(table, [str(spec.label)], task_type)
        rows = _choose_columns(spec, table, notices)
        names = rows.texts.name, rows.answers.name
        return {TRAIN: rows}

    parts = PartedDataSpec(**{key: getattr(spec, key) for key in PartedDataSpec.model_fields})
    divided = divide(parts, find, task_type, fitted, notices)
    divided = divided.around_copies(_compared, fitted, notices)
    portions = divided.portions
    features = cast(TextFeatures, fitted.features) if fitted else _fit(spec, portions[TRAIN])
    splits = {
        key: _split(portion, key, features, divided.label, notices)
        for key, portion in portions.items()
    }
    digests = {key: split.digest() for key, split in splits.items()}
    return divided.assemble(features, splits, digests, other_text, fitted, notices)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    features, label = cast(TextFeatures, fitted.features), label_of(fitted)
    rows = _read(spec, path, key, *_fitted_names(fitted), notices)
    portion = labelled(rows, rows.labels(), label, notices)
    portion.check_labels(label, spec.allow_drift, notices)
    return _split(portion, key, features, label, notices)


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[Tokens, dict[str, list[str]]]:
    """Every row's tokens, and all columns but the label: a prediction stands beside its text."""
    text, label = _fitted_names(fitted)
    table = read_table(path, key, [text], notices, spec)
    texts, answers = _column(table, text, "The texts"), table.find(label)
    features = cast(TextFeatures, fitted.features)
    inputs = _tokens(texts.cells.to_pylist(), path, key, features, notices)
    carried = (c for c in table.columns.values() if c is texts or c is not answers)
    return inputs, {column.name: column.cells.to_pylist() for column in carried}


def _fitted_names(fitted: Preprocessing) -> tuple[str, str]:
    return str(cast(TextFeatures, fitted.features).column), label_of(fitted).column


def _read(spec: DataSpec, path: Path, key: str, text: str, label: str, notices: list[str]) -> _Rows:
    table, problems = read_table(path, key, [label], notices, spec), Problems()
    with problems.collect():
        texts = _column(table, text, "The texts")
    with problems.collect():
        answers = _column(table, label, "The labels")
    problems.raise_if_any()
    return _Rows(table, texts, answers)


def _column(table: Table, name: str, content: str) -> Column:
    if (column := table.find(name)) is None:
        raise refuse(
            str(table.path),
            f"{content}, column {quoted(name)}, are missing.{did_you_mean(name, table.columns)}"
            f"\nIts columns: {listing(list(table.columns), most=30)}",
        )
    return column


def _choose_columns(spec: TextSpec, table: Table, notices: list[str]) -> _Rows:
    problems = Problems()
    with problems.collect():
        answers = table.named(str(spec.label), "data.label")
    with problems.collect():
        texts = None if spec.text is None else table.named(spec.text, "data.text")
    problems.raise_if_any()
    if texts is answers:
        raise refuse("data.text", "It is the label too. Name the column of the texts.")
    if texts is not None:
        return _Rows(table, texts, answers)
    others = [column for column in table.columns.values() if column is not answers]
    if not others:
        raise refuse(TRAIN, f"{table.path.name} has no column of texts, besides the label.")
    texts = max(others, key=lambda column: pc.sum(pc.utf8_length(column.cells)).as_py())
    if len(others) > 1:
        notices.append(f"The model reads column {quoted(texts.name)} only; data.text sets another.")
    return _Rows(table, texts, answers)


def _compared(portion: Portion[_Rows]) -> Iterator[Values]:
    yield comparable_texts(portion.source.texts.cells.take(portion.rows))


def _texts(portion: Portion[_Rows]) -> list[str]:
    return cast(list[str], portion.source.texts.cells.take(portion.rows).to_pylist())


def _fit(spec: TextSpec, training: Portion[_Rows]) -> TextFeatures:
    texts, column = _texts(training), training.source.texts.name
    if not any(texts):
        raise refuse("data.text", f"Column {quoted(column)} is empty in the training rows.")
    tokenizer = make_tokenizer(spec, texts)
    sizes = [len(tokens) for tokens, _ in tokenizer.encode_each(texts, spec.context)]
    lengths = bucket_lengths(sizes, spec.context)
    return TextFeatures(tokenizer=tokenizer, lengths=lengths, column=column)


def _split(
    portion: Portion[_Rows], key: str, features: TextFeatures, label: AnyLabel, notices: list[str]
) -> Split:
    inputs = _tokens(_texts(portion), portion.source.path, key, features, notices)
    targets = portion.labels if isinstance(label, MultiLabel) else label.targets(portion.labels)
    return Split(inputs, targets, portion.origins, features.buckets_of(inputs))


def _tokens(
    texts: list[str], path: Path, key: str, features: TextFeatures, notices: list[str]
) -> Tokens:
    length = features.inputs.length
    if len(texts) * length > MAX_TOKENS:
        raise refuse(
            key,
            f"{len(texts):,} rows of {length:,} tokens are more than the limit of {MAX_TOKENS:,}. "
            "Use fewer rows, or a smaller data.context.",
        )
    check_memory(_MEMORY_PER_TOKEN * len(texts) * length, path, key)
    inputs, cut = features.encode_padded(texts)
    if cut:
        notices.append(f"{key}: cut {counted(cut, 'text')} to {length:,} tokens.")
    if empty := texts.count(""):
        notices.append(f"{key} has {counted(empty, 'row')} with an empty text.")
    return inputs

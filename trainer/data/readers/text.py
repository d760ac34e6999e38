"""`data=text`: a table with a text in each row. `open_reader` hands other texts on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import pyarrow.compute as pc

from trainer.data.cells import Column, Table
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.tokenizers import Pretrained, Tokens, make_tokenizer
from trainer.data.columns.tokens import TextFeatures, bucket_lengths
from trainer.data.copies import Values, comparable_texts
from trainer.data.examples import LabelCells, Selection, TableExamples
from trainer.data.formats.documents.reading import is_running_text
from trainer.data.formats.other_tasks import refuse_generation
from trainer.data.memory import check_memory
from trainer.data.readers.base import (
    DataReader,
    ReadContext,
    changed_text,
    content_digest,
    label_fields,
)
from trainer.data.readers.documents import DocumentsReader, has_documents
from trainer.data.readers.running_text import RunningTextReader
from trainer.data.sources import Source
from trainer.data.sources.arrays import ArraySource, InputRows
from trainer.data.sources.grouped import GroupedByLength
from trainer.data.splits import TRAIN
from trainer.errors import Problem, Problems, did_you_mean, refuse
from trainer.schema.data import TextSpec
from trainer.signature import INPUTS
from trainer.wording import counted, listing, quoted

MAX_TOKENS = 2**29
_MEMORY_PER_TOKEN = 5


def open_reader(
    spec: TextSpec, context: ReadContext
) -> "TextsReader | RunningTextReader | DocumentsReader":
    """Choose among labelled texts, one running text, and documents."""
    kind, fitted = context.request.kind, context.fitted
    if (
        fitted.label_kind == "language_model"
        if fitted
        else spec.models_language(context.request.required)
    ):
        if kind not in ("auto", "language_model"):
            raise refuse("data.label", f"{kind} needs a table, and the column to predict.")
        documents = cast(TextFeatures, fitted.features).documents if fitted else has_documents(spec)
        if documents or (context.scored and not is_running_text(context.scored, "input")):
            return DocumentsReader(spec, context)
        return RunningTextReader(spec, context)
    if kind == "language_model":
        raise refuse("data.label", "A language model learns from a text file, and has no label.")
    return TextsReader(spec, context)


class TextsReader(DataReader[TextSpec, TableExamples, TextFeatures]):
    """Tokenizes one column of a table, and pads it to a few lengths."""

    def __init__(self, spec: TextSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._text = cast(TextFeatures, self.fitted.features).column if self.fitted else None
        self._labels = self.label_names

    def read(self, path: Path, key: str) -> dict[str, TableExamples]:
        examples = self.read_table(path, key, self._labels or [str(self._text or self.spec.text)])
        if self._text is None:
            self._choose_columns(examples.table)
        problems = Problems()
        with problems.collect():
            self._texts(examples)
        for name in self._labels:
            with problems.collect():
                required_column(examples.table, name, "The labels")
        problems.raise_if_any()
        return {TRAIN: examples}

    def label_cells(self, examples: TableExamples) -> LabelCells:
        return LabelCells(
            [required_column(examples.table, self._labels[0], "The labels")], examples.reader
        )

    def compared(
        self, chosen: Selection[TableExamples], features: TextFeatures | None
    ) -> Iterator[Values]:
        yield comparable_texts(self._texts(chosen.examples).cells.take(chosen.rows))

    def fit(self, train: Selection[TableExamples]) -> TextFeatures:
        column, context = self._texts(train.examples), self.spec.context
        if not any(texts := column.cells.take(train.rows).to_pylist()):
            raise refuse(
                "data.text", f"Column {quoted(column.name)} is empty in the training rows."
            )
        tokenizer = make_tokenizer(self.spec, texts)
        sizes = [len(tokens) for tokens, _ in tokenizer.encode_each(texts, context)]
        grouped = isinstance(tokenizer, Pretrained)  # its model is large, so padding is costly
        lengths = bucket_lengths(sizes, context, grouped)
        return TextFeatures(
            tokenizer=tokenizer, lengths=lengths, column=column.name, grouped=grouped
        )

    def encode(
        self,
        chosen: Selection[TableExamples],
        key: str,
        features: TextFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        inputs, fields = self._tokens(chosen, key, features), label_fields(chosen, label)
        source = ArraySource(
            {INPUTS: inputs, **fields}, chosen.origins, features.buckets_of(inputs)
        )
        if features.grouped and len(features.lengths) > 1:
            source.order = GroupedByLength(features.buckets_of(inputs))
        return source, content_digest(inputs.shape, [inputs], fields)

    def explain_change(
        self, changed: list[str], found: Mapping[str, TableExamples]
    ) -> Iterator[Problem]:
        return changed_text(changed)

    def open_rows(self, path: Path, key: str, features: TextFeatures) -> InputRows:
        examples = self.read_table(path, key, [str(self._text)])
        source, _ = self.encode(Selection.all_of(examples), key, features, None)
        # A prediction stands beside its text.
        labels = map(examples.table.find, self._labels)
        carried = examples.text_of(each for each in labels if each is not self._texts(examples))
        return InputRows(source.fields, source.take, source.origins, carried, source.lengths)

    def _texts(self, examples: TableExamples) -> Column:
        return required_column(examples.table, str(self._text), "The texts")

    def _choose_columns(self, table: Table) -> None:
        spec, problems = self.spec, Problems()
        if spec.label:
            refuse_generation(table, [spec.label], self.context.request.kind)
        with problems.collect():
            labels = table.named(spec.label, "data.label") if spec.label else None
        with problems.collect():
            texts = table.named(spec.text, "data.text") if spec.text else None
        problems.raise_if_any()
        if texts is labels:
            raise refuse("data.text", "It is the label too. Name the column of the texts.")
        if texts is None:
            taken = {
                each.name for each in (labels, *map(table.find, self.other_roles.values())) if each
            }
            others = [column for column in table.columns.values() if column.name not in taken]
            if not others:
                raise refuse(TRAIN, f"{table.path.name} has no column of texts, besides the label.")
            texts = max(others, key=lambda column: pc.sum(pc.utf8_length(column.cells)).as_py())
            if len(others) > 1:
                self.notices.append(
                    f"The model reads column {quoted(texts.name)} only; data.text sets another."
                )
        if labels:
            self.refuse_label_in_other_role(lambda name: table.find(name) is labels)
        if spec.weight and table.find(spec.weight) is texts:
            raise refuse("data.weight", "It is the input too. Name another.")
        self._text, self._labels = texts.name, [labels.name] if labels else []

    def _tokens(self, chosen: Selection[TableExamples], key: str, features: TextFeatures) -> Tokens:
        texts = self._texts(chosen.examples).cells.take(chosen.rows).to_pylist()
        length = features.inputs.length
        if len(texts) * length > MAX_TOKENS:
            raise refuse(
                key,
                f"{len(texts):,} rows of {length:,} tokens are more than the limit of "
                f"{MAX_TOKENS:,}. Use fewer rows, or a smaller data.context.",
            )
        check_memory(_MEMORY_PER_TOKEN * len(texts) * length, chosen.examples.path, key)
        inputs, cut = features.encode_padded(texts)
        if cut:
            self.notices.append(f"{key}: cut {counted(cut, 'text')} to {length:,} tokens.")
        if empty := texts.count(""):
            self.notices.append(f"{key} has {counted(empty, 'row')} with an empty text.")
        return inputs


def required_column(table: Table, name: str, content: str) -> Column:
    if (column := table.find(name)) is None:
        raise refuse(
            str(table.path),
            f"{content}, column {quoted(name)}, are missing.{did_you_mean(name, table.columns)}"
            f"\nIts columns: {listing(list(table.columns), most=30)}",
        )
    return column

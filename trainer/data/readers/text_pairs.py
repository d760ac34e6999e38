"""`data=text_pairs`: a table with two texts in each row, and perhaps a score or negatives."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Column, Indices, Table
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.text_pairs import LONE_TEXT, PairLabel, TextPairsFeatures
from trainer.data.columns.tokenizers import (
    Pretrained,
    Tokenizer,
    Tokens,
    make_tokenizer,
    parse_tokenizer,
)
from trainer.data.copies import Values, comparable_texts, number_copies
from trainer.data.examples import LabelCells, Selection, TableExamples
from trainer.data.formats.pair_columns import is_label, is_score, named_pair
from trainer.data.formats.pair_table import (
    choose_columns,
    refuse_lists,
    refuse_possible_scores,
    refuse_texts_as_names,
)
from trainer.data.formats.tables.lines import read_lines
from trainer.data.holdout import Shares
from trainer.data.memory import check_memory
from trainer.data.pair_groups import group_pairs
from trainer.data.parsing.dates import CellReader
from trainer.data.readers.base import (
    DataReader,
    ReadContext,
    changed_text,
    content_digest,
    label_fields,
)
from trainer.data.readers.text import MAX_TOKENS, required_column
from trainer.data.sources import Arrays, Rows, Source
from trainer.data.sources.arrays import ArraySource, InputRows
from trainer.data.sources.base import row_numbers
from trainer.data.spelling import name_key
from trainer.data.splits import TRAIN
from trainer.errors import Problem, refuse
from trainer.schema.data import TextSpec
from trainer.schema.data.text_pairs import TextPairsSpec
from trainer.signature import INPUTS
from trainer.wording import counted, listing, quoted

_MEMORY_PER_TOKEN = 8

Pairs = Selection[TableExamples]


def open_reader(spec: TextPairsSpec, context: ReadContext) -> "TextPairsReader":
    if context.request.kind not in ("auto", "similarity"):
        raise refuse("task.type", "data=text_pairs is for task=similarity.")
    return TextPairsReader(spec, context)


class TextPairsReader(DataReader[TextPairsSpec, TableExamples, TextPairsFeatures]):
    """Tokenizes each text of a pair by itself."""

    def __init__(self, spec: TextPairsSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._names = cast(TextPairsFeatures, self.fitted.features).columns if self.fitted else []
        self._score = next(iter(self.label_names), None)

    def read(self, path: Path, key: str) -> dict[str, TableExamples]:
        named = *(self._names[:2] or (self.spec.first, self.spec.second)), self._score
        examples = self.read_table(path, key, [name for name in named if name])
        table = examples.table
        if not self._names:
            self._choose_columns(examples)
        elif self._score is None:
            kept = {*self.spec.ignore, *self.other_roles.values(), *self._names}
            used = {column.name for column in map(table.find, kept) if column}
            labels = (n for n in table.columns if n not in used and (is_score(n) or is_label(n)))
            refuse_possible_scores([table.columns[n] for n in labels], examples.reader, key)
        for column in self._texts(table):
            refuse_lists(column)
        return {TRAIN: examples}

    def label_cells(self, examples: TableExamples) -> LabelCells:
        scores = required_column(examples.table, str(self._score), "The scores")
        return LabelCells([scores], examples.reader)

    def fit_label(self, examples: TableExamples) -> tuple[PairLabel, str]:
        first, second, *negatives = map(quoted, self._names)
        if self._score:
            reason = f"{quoted(self._score)} scores the pairs of texts in {first} and {second}"
        else:
            others = "".join(f" and {name}" for name in negatives)
            reason = (
                f"{first} and {second} are pairs of texts with no score, so each matches, with the "
                f"rest of its batch{others} as negatives"
            )
        return PairLabel(column=self._score, texts=len(self._names)), reason

    def select(self, examples: TableExamples, label: LabelEncoder | None) -> Pairs:
        columns = self._texts(examples.table)
        chosen = super().select(examples, label) if self._score else Selection.all_of(examples)
        if not self._score:
            chosen = replace(chosen, labels=_numbered(columns, chosen.rows))
        filled = ~(columns[0].matches("") | columns[1].matches(""))[chosen.rows]
        if not filled.any():
            raise refuse(str(examples.path), "No row has both texts of a pair.")
        if len(lacking := chosen.rows[~filled]):
            self.notices.append(
                f"{examples.path.name}: skipped {counted(len(lacking), 'pair')} with an empty "
                f"text, the first at {columns[0].where(int(lacking[0]))}."
            )
        return replace(chosen.take(np.flatnonzero(filled)), whole=None)

    def hold_out(
        self, whole: Pairs, label: LabelEncoder | None, shares: Shares
    ) -> dict[str, Pairs]:
        if any(shares) and not (self.spec.group or self.spec.time):
            numbers = _numbered(self._texts(whole.examples.table)[:2], whole.rows)
            groups, notice = group_pairs(*numbers.T)
            if notice:
                self.notices.append(notice)
                whole = replace(whole, copies=groups)
        return super().hold_out(whole, label, shares)

    def find_copies(self, whole: Pairs, train: Pairs) -> None:
        return None  # `hold_out` has kept them together

    def compared(self, chosen: Pairs, features: TextPairsFeatures | None) -> Iterator[Values]:
        columns = self._texts(chosen.examples.table)[:2]
        first, second = (comparable_texts(column.cells.take(chosen.rows)) for column in columns)
        in_order = pc.less_equal(first, second)
        yield pc.if_else(in_order, first, second)
        yield pc.if_else(in_order, second, first)

    def fit(self, train: Pairs) -> TextPairsFeatures:
        spec, model = self.spec, self.context.text_encoder
        own = (model.prefix,) * 2 if self._score else (model.query_prefix, model.document_prefix)
        first = own[0] if spec.first_prefix is None else spec.first_prefix
        second = own[1] if spec.second_prefix is None else spec.second_prefix
        sides = [c.cells.take(train.rows).to_pylist() for c in self._texts(train.examples.table)]
        name = model.tokenizer if spec.tokenizer == "auto" else spec.tokenizer
        texts = (text for side in ([first, second], *sides) for text in side)
        tokenizer = make_tokenizer(TextSpec(tokenizer=name), texts)
        context = model.context if spec.context == "auto" else spec.context
        features = TextPairsFeatures(
            tokenizer=_lower_casing(tokenizer) if model.lower_case else tokenizer,
            columns=self._names,
            prefixes=(first, second),
            context=context,
            longest=context,
        )
        tokens = [features.tokenize(side, at)[0] for at, side in enumerate(sides)]
        return features.model_copy(update={"longest": int(features.lengths(tokens).max())})

    def encode(
        self, chosen: Pairs, key: str, features: TextPairsFeatures, label: LabelEncoder | None
    ) -> tuple[Source, str]:
        columns = dict(enumerate(self._texts(chosen.examples.table)))
        sides = self._tokenize(columns, chosen.rows, key, features)
        length = int((lengths := features.lengths(sides)).max())
        if (size := len(lengths) * length * len(sides)) > MAX_TOKENS:
            raise refuse(
                key,
                f"{len(lengths):,} rows of {len(sides)} × {length:,} tokens are more than the "
                f"limit of {MAX_TOKENS:,}. Use fewer rows, or a smaller data.context.",
            )
        check_memory(_MEMORY_PER_TOKEN * size, chosen.examples.path, key)
        inputs, fields = features.padded(sides, length), label_fields(chosen, label)
        source = ArraySource({INPUTS: inputs, **fields}, chosen.origins, lengths)
        return source, content_digest(inputs.shape, [inputs], fields)

    def explain_change(
        self, changed: list[str], found: Mapping[str, TableExamples]
    ) -> Iterator[Problem]:
        return changed_text(changed)

    def open_rows(self, path: Path, key: str, features: TextPairsFeatures) -> InputRows:
        examples = self._lines(path, key) or self.read_table(path, key, self._known_names)
        columns = self._to_predict(examples.table, features)
        for column in columns.values():
            refuse_lists(column)
            if empty := int(column.matches("").sum()):
                name = quoted(column.name)
                self.notices.append(f"{key} has {counted(empty, 'row')} with no text in {name}.")
        sides = self._tokenize(columns, np.arange(len(examples)), key, features)

        def encode(rows: Rows) -> Arrays:
            wanted = row_numbers(rows, len(examples)).tolist()
            chosen = [[side[row] for row in wanted] for side in sides]
            return {INPUTS: features.padded(chosen, features.context)}

        fields = {INPUTS: replace(features.fields[INPUTS], shape=(features.context, len(sides)))}
        carried = examples.text_of([examples.table.find(self._score) if self._score else None])
        return InputRows(fields, encode, examples.origins, carried, features.lengths(sides))

    @property
    def _known_names(self) -> list[str]:
        return [*self._names[:2], LONE_TEXT]

    def _lines(self, path: Path, key: str) -> TableExamples | None:
        """The texts on the lines of a text file, unless it is a table that names its columns."""
        table = read_lines(path, key, LONE_TEXT, self.spec.encoding, notices := list[str]())
        if table is None:
            return None
        first = {name_key(cell) for cell in re.split(r"[,;\t|]", table.any_column.text(0))}
        if named_pair(first) or first & set(map(name_key, self._known_names)):
            return None
        if table.any_column.matches(r".*\t.*").all():
            return None
        self.notices.extend([*notices, f"{path.name} was read as a text on each line."])
        return TableExamples(table, CellReader(table, self.spec.decimal, self.spec.date_order))

    def _choose_columns(self, examples: TableExamples) -> None:
        table = examples.table
        reserved = [each.name for each in map(table.find, self.other_roles.values()) if each]
        self._names, self._score, unread = choose_columns(
            table, self.spec, examples.reader, reserved
        )
        if self._score:
            self.refuse_label_in_other_role(lambda n: table.find(n) is table.find(str(self._score)))
        if unread:
            self.notices.append(f"The model does not read: {listing(unread)}.")

    def _texts(self, table: Table) -> list[Column]:
        """The first texts, the second, and those negatives that the table has."""
        pair = [required_column(table, name, "The texts") for name in self._names[:2]]
        return [*pair, *filter(None, map(table.find, self._names[2:]))]

    def _to_predict(self, table: Table, features: TextPairsFeatures) -> dict[int, Column]:
        """The columns of pairs or of single texts, by the side whose prefix each takes."""
        first, second = self._names[:2]
        if table.find(first) is None and table.find(second) is None:
            first, second = named_pair(table.columns) or (first, second)
        if found := {at: c for at, c in enumerate(map(table.find, (first, second))) if c}:
            texts, column = table.find(LONE_TEXT), next(iter(found.values()))
            if texts and (lacking := column.matches("") & ~texts.matches("")).any():
                reason = f"has no {column.name}, as other rows do. Use one name in all rows."
                raise texts.refuse(lacking, reason)
            return found
        lone = table.find(LONE_TEXT) or (table.any_column if len(table.columns) == 1 else None)
        pair = f"{quoted(first)} or {quoted(second)}"
        if lone is None:
            raise refuse(
                str(table.path),
                f"It needs a column {quoted(LONE_TEXT)}, {pair}, or those two for pairs."
                f"\nIts columns: {listing(list(table.columns), most=30)}",
            )
        refuse_texts_as_names(table, [lone.name], self.spec, f"Put the name {LONE_TEXT} above it.")
        if len(set(features.prefixes)) > 1:
            reason = f"The model's two kinds of text have different prefixes. Call them {pair}."
            raise refuse(str(table.path), reason)
        return {0: lone}

    def _tokenize(
        self, columns: Mapping[int, Column], rows: Indices, key: str, features: TextPairsFeatures
    ) -> list[list[Tokens]]:
        found = [features.tokenize(c.cells.take(rows).to_pylist(), at) for at, c in columns.items()]
        if cut := sum(count for _, count in found):
            self.notices.append(
                f"{key}: cut {counted(cut, 'text')} to {features.context:,} tokens."
            )
        return [tokens for tokens, _ in found]


def _numbered(columns: Sequence[Column], rows: Indices) -> Indices:
    """A number for each cell of these rows, which equal texts share. An empty one gets -1."""
    texts = pa.concat_arrays([comparable_texts(column.cells.take(rows)) for column in columns])
    numbers = np.where(pc.equal(texts, ""), -1, number_copies([texts], len(texts)))
    return np.ascontiguousarray(numbers.reshape(len(columns), -1).T)


def _lower_casing(tokenizer: Tokenizer) -> Tokenizer:
    """Make a pretrained tokenizer put its texts in lower case first."""
    from tokenizers import normalizers

    assert isinstance(tokenizer, Pretrained)  # a pretrained model takes no other
    backend = parse_tokenizer(tokenizer.definition)
    steps = [normalizers.Lowercase(), *([backend.normalizer] if backend.normalizer else [])]
    backend.normalizer = normalizers.Sequence(steps)
    return tokenizer.model_copy(update={"definition": backend.to_str()})

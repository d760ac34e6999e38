"""`data=tagged`: sentences with a tag for each word."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.sentences import SentenceFeatures, Window
from trainer.data.columns.tags import Tags, stray_tags
from trainer.data.columns.word_pieces import WordTraits, load_for_words
from trainer.data.copies import Values, comparable_texts
from trainer.data.examples import MAX_CLASSES, LabelCells, Selection
from trainer.data.formats.sentences import Sentences, choose_columns
from trainer.data.formats.tables.conll import CONLL
from trainer.data.formats.tables.tagged import stored_tag_names
from trainer.data.formats.tagged_words import TAGS, TEXT, TOKENS
from trainer.data.readers.base import DataReader, ReadContext, changed_text
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.sources.grouped import GroupedByLength
from trainer.data.sources.ragged import Ragged, RaggedSource
from trainer.data.splits import TRAIN
from trainer.errors import Problem, refuse
from trainer.schema.data.tagged import USUAL_CONTEXT, TaggedSpec
from trainer.signature import INPUTS, TARGET, WORD_STARTS
from trainer.wording import counted, listing, quoted

MAX_SENTENCE_TOKENS = 2**16
_BUCKET_MULTIPLE = 4

Chosen = Selection[Sentences]


def open_reader(spec: TaggedSpec, context: ReadContext) -> "TaggedReader":
    if context.request.kind not in ("auto", "tagging") or not context.request.required:
        raise refuse("task.type", "data=tagged is for task=tagging. Leave it out.")
    return TaggedReader(spec, context)


class TaggedReader(DataReader[TaggedSpec, Sentences, SentenceFeatures]):
    """Puts each word's tag on its first token.

    In training, each window of a long sentence is an example. Elsewhere a sentence stays one
    example, whose windows lie end to end, so an entity is scored whole even where they meet.
    """

    def __init__(self, spec: TaggedSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._columns: tuple[str, str] | None = None
        self._label: Tags | None = None
        if fitted := context.fitted:
            self._label = cast(Tags, fitted.label)
            self._columns = cast(SentenceFeatures, fitted.features).column, self._label.column

    def read(self, path: Path, key: str) -> dict[str, Sentences]:
        return {TRAIN: self._read(path, key, labelled=True)}

    def label_cells(self, examples: Sentences) -> LabelCells:
        return LabelCells.of(examples.tag_column)

    def fit_label(self, examples: Sentences) -> tuple[LabelEncoder, str]:
        column, names = examples.tag_column, self._tag_names(examples)
        tags = examples.tags(names)
        counts = Counter(chain.from_iterable(tags))
        if not 2 <= len(counts) <= MAX_CLASSES or len(names) > MAX_CLASSES:
            raise refuse(
                "data.label",
                f"Column {quoted(column.name)} has {counted(len(names or counts), 'different tag')}"
                f", and a tagger takes 2 to {MAX_CLASSES:,}. Name the column of the tags.",
            )
        if names and (unnamed := counts.keys() - set(names)):
            raise examples.refuse_tag(tags, unnamed, "is not among data.tag_names.")
        if strays := stray_tags(counts):
            raise examples.refuse_tag(tags, strays, "has no prefix such as B- or I-, as others do.")
        if not names and all(map(str.isdecimal, counts)):
            self.notices.append(
                "The tags are numbers, so entities cannot be scored. If they mark any, name them "
                "in order: data.tag_names=[O,B-PER,I-PER]."
            )
        self._label = Tags.of(column.name, counts, names)
        if examples.table.separator == CONLL:
            reason = f"{examples.path.name} has a word on each line, and its tag in {column.name}"
        else:
            reason = f"{quoted(column.name)} has a tag for each of {quoted(examples.words_name)}"
        return self._label, reason

    def select(self, examples: Sentences, label: LabelEncoder | None) -> Chosen:
        assert isinstance(label, Tags)
        tags = examples.tags(self._tag_names(examples) or label.numbered)
        rows = np.flatnonzero([bool(each) for each in tags])
        if len(rows) < len(tags):
            self.report_unlabelled(examples.tag_column, np.setdiff1d(np.arange(len(tags)), rows))
        self._check_unknown(examples, tags, label)
        labels = np.fromiter((tags[row] for row in rows), object, len(rows))
        return Selection(examples, rows, labels)

    def compared(self, chosen: Chosen, features: SentenceFeatures | None) -> Iterator[Values]:
        yield comparable_texts(pa.array([" ".join(words) for words in _words(chosen)]))

    def fit(self, train: Chosen) -> SentenceFeatures:
        name, context = self.spec.tokenizer, self.spec.context
        return SentenceFeatures(
            column=train.examples.words_name,
            tokenizer=WordTraits.fit(_words(train)) if name == "auto" else load_for_words(name),
            context=USUAL_CONTEXT if context == "auto" else context,
        )

    def encode(
        self, chosen: Chosen, key: str, features: SentenceFeatures, label: LabelEncoder | None
    ) -> tuple[Source, str]:
        sentences = self._windows(chosen, key, features)
        parts = [1 if key != TRAIN else len(windows) for windows in sentences]
        examples = sentences if key != TRAIN else [[each] for each in chain(*sentences)]
        targets = None
        if isinstance(label, Tags) and chosen.labels is not None:
            targets = chain.from_iterable(label.number_all(chosen.labels))
        ragged, sizes = _laid_out(examples, targets, features)
        context, rounded = features.context, -(-sizes // _BUCKET_MULTIPLE) * _BUCKET_MULTIPLE
        lengths = np.where(
            sizes > context, -(-sizes // context) * context, rounded.clip(1, context)
        )
        source = RaggedSource(
            ragged,
            sizes,
            lengths,
            int(lengths.max()) if key == TRAIN else context,
            chosen.origins.repeat(parts),
            None if chosen.weights is None else chosen.weights.repeat(parts),
        )
        source.files = chosen.examples.files(chosen.rows.repeat(parts))
        if key == TRAIN:
            source.order = GroupedByLength(sizes)
        else:
            source.words = _words(chosen)
        return source, source.digest()

    def count_classes(self, train: Chosen, source: Source, label: LabelEncoder) -> list[int]:
        assert train.labels is not None
        counts = Counter(chain.from_iterable(train.labels))
        return [counts[tag] for tag in cast(Tags, label).classes]

    def explain_change(
        self, changed: list[str], found: Mapping[str, Sentences]
    ) -> Iterator[Problem]:
        return changed_text(changed)

    def open_rows(self, path: Path, key: str, features: SentenceFeatures) -> InputRows:
        examples = self._read(path, key, labelled=False)
        source, _ = self.encode(Selection.all_of(examples), key, features, None)
        carried = examples.carried()
        return InputRows(source.fields, source.take, source.origins, carried, source.lengths)

    def _read(self, path: Path, key: str, labelled: bool) -> Sentences:
        spec = self.spec
        named = self._columns or filter(None, (spec.tokens, spec.label))
        found = self.read_table(path, key, [*named, *TOKENS, *TAGS, TEXT])
        if self._columns is None:
            if found.table.separator == CONLL:
                self.refuse_cell_keys()
            self._columns = choose_columns(found.table, spec.tokens, spec.label, self.notices)
            self.refuse_label_in_other_role(lambda name: name in (self._columns or ()))
        return Sentences(found, *self._columns, labelled)

    def _tag_names(self, examples: Sentences) -> list[str]:
        """What a file's numbers stand for: by the config, or else by the file itself."""
        return self.spec.tag_names or stored_tag_names(examples.path, examples.tag_column.name)

    def _check_unknown(self, examples: Sentences, tags: list[list[str]], label: Tags) -> None:
        counts = Counter(chain.from_iterable(tags))
        if not (unknown := sorted(counts.keys() - set(label.classes))):
            return
        words = sum(counts[tag] for tag in unknown)
        if 2 * words > counts.total():
            known = f"Those are {listing(label.classes)}."
            raise examples.refuse_tag(tags, set(unknown), f"is no tag of training. {known}")
        if label.entities and (strays := stray_tags([*label.classes, *unknown]) & set(unknown)):
            raise examples.refuse_tag(tags, strays, "has no prefix such as B- or I-, as others do.")
        self.notices.append(
            f"{examples.path.name} has {counted(words, 'word')} with a tag that training lacks: "
            f"{listing(unknown)}. They count in every score but the loss."
        )

    def _windows(self, chosen: Chosen, key: str, features: SentenceFeatures) -> list[list[Window]]:
        sentences = list(map(features.windows, _words(chosen)))
        for row, windows in zip(chosen.rows.tolist(), sentences, strict=True):
            if (size := sum(len(each.tokens) for each in windows)) > MAX_SENTENCE_TOKENS:
                raise refuse(
                    chosen.examples.table.any_column.row_place(row),
                    f"This sentence has {size:,} tokens; the limit is {MAX_SENTENCE_TOKENS:,}. "
                    "Divide it. In CoNLL, an empty line ends a sentence.",
                )
        if long := sum(len(windows) > 1 for windows in sentences):
            self.notices.append(
                f"{key}: {counted(long, 'sentence')} of more than {features.context:,} tokens "
                "will be read in parts."
            )
        return sentences


def _words(chosen: Chosen) -> list[list[str]]:
    return [chosen.examples.words[row] for row in chosen.rows.tolist()]


def _laid_out(
    examples: Sequence[list[Window]], targets: Iterator[int] | None, features: SentenceFeatures
) -> tuple[dict[str, Ragged], np.ndarray[Any, Any]]:
    """The fields and sizes of examples. Every window but an example's last is padded."""
    context, padding = features.context, features.tokenizer.padding
    sizes = np.array([context * (len(each) - 1) + len(each[-1].tokens) for each in examples])
    tokens, starts = np.full(sizes.sum(), padding, np.int32), np.zeros(sizes.sum(), np.bool_)
    for windows, first in zip(examples, (np.cumsum(sizes) - sizes).tolist(), strict=True):
        for at, window in enumerate(windows):
            place = first + at * context
            tokens[place : place + len(window.tokens)] = window.tokens
            starts[place:][window.starts] = True
    fields = {INPUTS: Ragged(tokens, padding), WORD_STARTS: Ragged(starts, False)}
    if targets is not None:
        fields[TARGET] = Ragged(np.full(len(tokens), -1, np.int32), -1)
        fields[TARGET].values[starts] = np.fromiter(targets, np.int32)
    return fields, sizes

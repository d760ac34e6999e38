"""`data=chat`: conversations, or pairs of them, encoded with a chat template and packed in rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.chat import ChatFeatures, Preference
from trainer.data.columns.chat_fitting import choose_context, choose_encoding
from trainer.data.columns.chat_tokens import ChatEncoder, TokenSequence
from trainer.data.columns.tokens import NextToken, bucket_lengths
from trainer.data.corpus.progress import Progress
from trainer.data.examples import Selection
from trainer.data.formats.chat_examples import ChatExamples, prompt_keys
from trainer.data.formats.chat_table import ChatLayout, find_layout
from trainer.data.formats.conversations import ASSISTANT, Conversation, Malformed
from trainer.data.readers.base import ReadContext, changed_data
from trainer.data.readers.prompt_tables import PromptTableReader, refuse_rated_answers
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.sources.mixed import mixed
from trainer.data.sources.packed import PackedSource, Sequences, best_fit
from trainer.data.splits import TRAIN
from trainer.errors import Problem, Problems, refuse
from trainer.schema.data import ChatSpec
from trainer.signature import MOST_PAIRS_IN_A_ROW
from trainer.wording import counted, printable

_KINDS = ("auto", "language_model", "preference")
_TRAINING_PROMPTS = 16
_MOST_SHOWN = 400


@dataclass(frozen=True)
class _Item:
    """A sequence, or the two of a pair, and the place of its example in a selection."""

    at: int
    sides: Sequence[TokenSequence]


class ChatReader(PromptTableReader[ChatExamples, ChatFeatures]):
    """Holds out whole conversations, and then fills the rows of each split."""

    def __init__(self, spec: ChatSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        if (kind := context.request.kind) not in _KINDS:
            raise refuse("task.type", f"{kind} needs a label, and data=chat has none.")
        kind = self.fitted.label_kind if self.fitted else kind
        self._paired = None if kind == "auto" else kind == "preference"
        self._by_all_prompts: bool | None = None
        self._fitted_to: tuple[Selection[ChatExamples], list[_Item]] | None = None

    def fit_label(self, examples: ChatExamples) -> tuple[LabelEncoder, str]:
        if self._paired:
            return Preference(), "the data has chosen and rejected answers"
        return NextToken(vocabulary=0), "the data is conversations"

    def select(self, examples: ChatExamples, label: LabelEncoder | None) -> Selection[ChatExamples]:
        """Check every row, and leave out those that teach nothing."""
        problems, skipped = Problems(), defaultdict(list)
        keys, kept = np.zeros((len(examples), 2), np.int64), []
        for row in range(len(examples)):
            with examples.blaming(row, problems):
                sides = examples.conversations(row)
                for side in sides:
                    _check_turns(side)
                keys[row] = prompt_keys(sides[0])
                if not all(side.answers for side in sides):
                    skipped["with an empty answer, or none that has weight"].append(row)
                elif len(sides) == 2 and sides[0] == sides[1]:
                    skipped["whose two answers are the same"].append(row)
                else:
                    kept.append(row)
        problems.raise_if_any()
        for why, rows in skipped.items():
            told = (
                f"{counted(len(rows), self._noun)} {why}, the first at {examples.place(rows[0])}."
            )
            if not kept:
                raise refuse(str(examples.path), f"Nothing is left to learn: it has {told}")
            self.notices.append(f"Skipped {told}")
        # Where most begin with one of a few greetings, only the later turns tell them apart.
        if self._by_all_prompts is None:  # the training data decides for every file
            self._by_all_prompts = len(np.unique(keys[kept, 0])) ** 2 <= len(kept)
        self._keys[examples] = keys[:, int(self._by_all_prompts)]
        return Selection(examples, np.array(kept, dtype=np.int64))

    def fit(self, train: Selection[ChatExamples]) -> ChatFeatures:
        spec, model, examples = self.spec, self.context.chat_model, train.examples
        conversations = (each for row in train.rows for each in examples.conversations(row))
        system = examples.layouts[0].default_system
        tokenizer, template = choose_encoding(spec, model, conversations, system)
        encoder = ChatEncoder(template, tokenizer)
        ends = encoder.ends
        items = self._tokenize(train, TRAIN, encoder)
        self._fitted_to = train, items
        sizes = [max(len(side.tokens) for side in item.sides) for item in items]
        context = choose_context(spec, model, sizes)
        packed = model.can_pack and not spec.weight if spec.pack == "auto" else spec.pack
        return ChatFeatures(
            tokenizer=tokenizer,
            template=template,
            ends=ends,
            lengths=[context] if packed else sorted({*bucket_lengths(sizes, context), context}),
            packed=packed,
            paired=bool(self._paired),
        )

    def encode(
        self,
        chosen: Selection[ChatExamples],
        key: str,
        features: ChatFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        if self._fitted_to and self._fitted_to[0] is chosen:
            items, self._fitted_to = self._fitted_to[1], None
        else:
            items = self._tokenize(chosen, key, features.encoder)
        items, examples = self._cut(items, chosen, key, features.inputs.length), chosen.examples
        parts = examples.parts_of(chosen.rows)
        by_part: dict[int, list[_Item]] = defaultdict(list)
        for item in items:
            by_part[int(parts[item.at])].append(item)
        if key == TRAIN:
            self._refuse_empty_parts(set(by_part))
        encoded = [self._source(own, chosen, features) for own in by_part.values()]
        source, digest = encoded[0]
        if len(examples.layouts) > 1:
            weights = [part.weight for part in self.spec.parts.values()]
            source, digest = mixed(encoded, [weights[at] for at in by_part], training=key == TRAIN)
        rows = chosen.rows[np.unique([item.at for item in items])].tolist()
        if key == TRAIN and not self.fitted:
            self._describe(items, len(rows), len(source), features)
        rows = rows[:_TRAINING_PROMPTS] if key == TRAIN else rows
        source.prompts = [examples.prompt(row, answered=True) for row in rows]
        return source, digest

    def explain_change(
        self, changed: list[str], found: Mapping[str, ChatExamples]
    ) -> Iterator[Problem]:
        for key in [TRAIN] if TRAIN in changed else changed:
            yield changed_data(key, "This gives other conversations than those that", "them")

    def open_rows(self, path: Path, key: str, features: ChatFeatures) -> InputRows:
        """Read prompts. They have no fields, as they are encoded when they are answered."""
        table = self._lines(path, key) or self._table(path, key)
        layout = find_layout(table, self.spec, key, needs_answers=False)
        examples, problems, prompts = ChatExamples([layout], self.spec, 1), Problems(), []
        self._tell_unused(layout)
        for row in range(len(examples)):
            with examples.blaming(row, problems):
                prompts.append(examples.prompt(row, answered=False))
                _check_prompt(prompts[-1].conversation)
                features.encoder.prompt(prompts[-1].conversation)
        problems.raise_if_any()
        carried = {name: column.cells.to_pylist() for name, column in table.columns.items()}
        source = InputRows({}, lambda _: {}, table.lines, carried)
        source.prompts = prompts
        return source

    @property
    def _noun(self) -> str:
        return "pair" if self._paired else "conversation"

    def _examples(self, layouts: Sequence[ChatLayout]) -> ChatExamples:
        if self._paired is None:  # the training data decides
            self._paired = all(len(layout.answers) == 2 for layout in layouts)
        for layout in layouts:
            path = layout.table.path
            if self._paired and len(layout.answers) < 2:
                reason = "task=preference needs pairs: columns chosen and rejected."
                raise refuse(str(path), f"{reason} Name others in data.chosen and data.rejected.")
            if len(layout.answers) == 2 and not self._paired:
                self.notices.append(f"{path.name} holds pairs; only the chosen answers are used.")
            refuse_rated_answers(layout)
            self._tell_unused(layout)
        return ChatExamples(layouts, self.spec, 2 if self._paired else 1)

    def _tokenize(
        self, chosen: Selection[ChatExamples], key: str, encoder: ChatEncoder
    ) -> list[_Item]:
        examples, problems, items, typed = chosen.examples, Problems(), [], encoder.typed
        size = examples.bytes_each
        with closing(Progress(key, size * len(chosen.rows))) as progress:
            for at, row in enumerate(chosen.rows.tolist()):
                with examples.blaming(row, problems):
                    items += _items(at, examples.conversations(row), encoder)
                progress.advance(size, cached=False)
        problems.raise_if_any()
        if typed := encoder.typed - typed:
            self.notices.append(
                f"{key}: the text of a special token stands in {counted(typed, 'conversation')}, "
                "and is read as plain text."
            )
        if encoder.left_out and key == TRAIN:
            self.notices.append("The chat template leaves out the assistant's reasoning.")
        if len(items) > len(chosen.rows):
            self.notices.append(
                f"{key}: the chat template rewrites earlier turns, so answers are read apart, each "
                f"after its own prompt: {len(items):,} sequences for {len(chosen.rows):,}."
            )
        return items

    def _cut(
        self, items: list[_Item], chosen: Selection[ChatExamples], key: str, context: int
    ) -> list[_Item]:
        """Cut off what follows the last trained token that a row holds, and count the loss."""
        kept, cut, lost, trained = [], set(), 0, 0
        for item in items:
            whole = sum(int(side.trained.sum()) for side in item.sides)
            places = [np.flatnonzero(side.trained[:context]) for side in item.sides]
            left = sum(map(len, places)) if all(map(len, places)) else 0
            trained, lost = trained + whole, lost + whole - left
            if left < whole:
                cut.add(item.at)
            if left:
                ends = zip(item.sides, (int(own[-1]) + 1 for own in places), strict=True)
                sides = [TokenSequence(side.tokens[:end], side.trained[:end]) for side, end in ends]
                kept.append(_Item(item.at, sides))
        if not kept:
            reason = f"No answer of {key} begins within {context:,} tokens, so nothing is left."
            raise refuse("data.context", f"{reason} Raise it, or use shorter prompts.")
        if cut:
            dropped = len(cut - {item.at for item in kept})
            self.notices.append(
                f"{key}: of {counted(len(chosen.rows), self._noun)}, cut {len(cut) - dropped:,} to "
                f"{context:,} tokens (data.context) and dropped {dropped:,} for a long prompt, "
                f"which loses {lost:,} of {trained:,} answer tokens. The first is at "
                f"{chosen.examples.place(int(chosen.rows[min(cut)]))}."
            )
        return kept

    def _source(
        self, items: list[_Item], chosen: Selection[ChatExamples], features: ChatFeatures
    ) -> tuple[Source, str]:
        each = [side for item in items for side in item.sides]
        sequences = Sequences(
            [side.tokens for side in each], [side.trained for side in each], len(items[0].sides)
        )
        places = np.array([item.at for item in items])
        weights = None if chosen.weights is None else chosen.weights[places]
        rows = [[at] for at in range(len(items))]
        if features.packed:
            # A row has one weight.
            alike: dict[float, list[int]] = defaultdict(list)
            for at in range(len(items)):
                alike[1.0 if weights is None else float(weights[at])].append(at)
            room = features.inputs.length
            most = MOST_PAIRS_IN_A_ROW if features.paired else room
            rows = [
                [group[at] for at in row]
                for group in alike.values()
                for row in best_fit(sequences.sizes[group].tolist(), room, most)
            ]
        buckets = () if features.packed else features.lengths
        origins = chosen.origins[places]
        digest = hashlib.sha256()
        for array in (sequences.offsets, sequences.tokens, sequences.trained):
            digest.update(array.data)
        source = PackedSource(sequences, rows, features.fields, origins, weights, buckets)
        return source, digest.hexdigest()

    def _describe(self, items: list[_Item], count: int, rows: int, features: ChatFeatures) -> None:
        sides = [side for item in items for side in item.sides]
        tokens = sum(len(side.tokens) for side in sides)
        trained = sum(int(side.trained.sum()) for side in sides)
        packing = f", packed in {counted(rows, 'row')} of {features.inputs.length:,}"
        self.notices.append(
            f"Training has {counted(count, self._noun)} of {tokens:,} tokens"
            f"{packing * features.packed}. The loss is on {trained:,} of the tokens."
        )
        first = items[0].sides[0]
        before, mark, rest = features.marked(first.tokens, first.trained).partition("[[")
        self.notices.append(
            f"The first, with those tokens in [[ ]]: {_ends(before)}{mark}{_ends(rest)}"
        )


def _items(at: int, conversations: list[Conversation], encoder: ChatEncoder) -> list[_Item]:
    sides = list(map(encoder.sequences, conversations))
    if len(sides) == 2 and any(len(side) > 1 for side in sides):
        raise Malformed(
            "An answer goes on for several turns, and the chat template rewrites earlier turns. "
            "End it after one, or set data.template=plain."
        )
    return [_Item(at, each) for each in zip(*sides, strict=True)]


def _ends(text: str) -> str:
    """A text on one line, without the middle if it is long."""
    half = _MOST_SHOWN // 2
    return printable(text if len(text) <= _MOST_SHOWN else f"{text[:half]} ... {text[-half:]}")


def _check_prompt(conversation: Conversation) -> None:
    if not any(m["role"] != ASSISTANT and m["content"].strip() for m in conversation.messages):
        raise Malformed("It has no prompt: nothing is said to the assistant.")


def _check_turns(conversation: Conversation) -> None:
    _check_prompt(conversation)
    if all(each["role"] != ASSISTANT for each in conversation.messages):
        raise Malformed("It has no message of the assistant, so there is nothing to learn from it.")


open_reader = ChatReader

"""`task=seq2seq`: the rows of a table as prompts and answers for an encoder-decoder.

It reads under `data=chat`, `data=table` and `data=text`, as the model decides on the task.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from trainer.data.cells import Table
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.chat_fitting import choose_context
from trainer.data.columns.seq2seq import Seq2SeqFeatures, WrittenLabel
from trainer.data.columns.tokenizers import Pretrained, load_pretrained
from trainer.data.examples import Selection
from trainer.data.formats.chat_examples import prompt_keys
from trainer.data.formats.chat_table import ChatLayout, find_layout, template_columns
from trainer.data.formats.conversations import USER, ChatPrompt, Conversation, Malformed, message
from trainer.data.formats.other_tasks import is_free_text
from trainer.data.formats.seq2seq_table import (
    Seq2SeqExamples,
    check_layout,
    prompt_column,
    with_names,
)
from trainer.data.readers.base import ReadContext, changed_data
from trainer.data.readers.prompt_tables import PromptTableReader, refuse_rated_answers
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.sources.mixed import mixed
from trainer.data.sources.seq2seq import Pair, Seq2SeqSource, bucket_numbers, buckets_for
from trainer.data.splits import TRAIN
from trainer.errors import Problem, Problems, refuse
from trainer.schema.data import ChatSpec, DataSpec
from trainer.wording import counted, quoted

_UNUSED_KEYS = ("chosen", "rejected", "template", "pack")
_SHORTEST_CONTEXT = 4


class NoTextLabelError(Exception):
    """Under `task=auto`, the label is not a text to write."""


def open_reader(spec: DataSpec, context: ReadContext) -> "Seq2SeqReader":
    return Seq2SeqReader(_as_chat(spec), context, of_label=spec.type != "chat")


def _as_chat(spec: DataSpec) -> ChatSpec:
    """The keys of any kind of table as those of `data=chat`. One that has no use is refused."""
    if spec.type not in ("chat", "table", "text"):
        raise refuse("data.type", "seq2seq learns from a table of texts. Leave it out.")
    usual, problems = type(spec)(), Problems()
    given = {name: value for name, value in spec if value != getattr(usual, name)}
    if spec.type == "text":
        given["context"] = spec.context
        given["prompt"] = given.pop("text", None)
    for name in given:
        if name in _UNUSED_KEYS or name not in ChatSpec.model_fields:
            problems.add(f"data.{name}", "seq2seq has no use for it.")
    if isinstance(given.get("label"), list):
        problems.add("data.label", "seq2seq writes one text. To join columns, use data.response.")
    problems.raise_if_any()
    return ChatSpec.model_construct(**given)


class Seq2SeqReader(PromptTableReader[Seq2SeqExamples, Seq2SeqFeatures]):
    """Holds out whole prompts, each with all its answers, and tokenizes both sides."""

    def __init__(self, spec: ChatSpec, context: ReadContext, of_label: bool) -> None:
        """With `of_label` the data has a label, which `task=auto` may find to be no text."""
        self._answer_key = "data.label" if spec.label else "data.response"
        self._may_be_classes = of_label and context.request.kind == "auto" and not context.fitted
        if context.fitted and not spec.prompt:
            stored = cast(Seq2SeqFeatures, context.fitted.features).prompt
            spec = spec.model_copy(update={"prompt": stored})
        super().__init__(spec, context)
        self._texts: dict[Seq2SeqExamples, list[tuple[str, str]]] = {}
        self._tables: dict[Path, Table] = {}
        self._fitted_to: tuple[Selection[Seq2SeqExamples], list[Pair]] | None = None

    @property
    def _noun(self) -> str:
        return "row"

    def read_training(self) -> dict[str, Seq2SeqExamples]:
        if not self.fitted:
            key, part = next(iter(self.spec.parts.items()))
            self._choose_columns(self._table(Path(part.path), key))
        return super().read_training()

    def _choose_columns(self, table: Table) -> None:
        """Check the column of the answers, and find that of the prompts if it is not named."""
        spec = self.spec
        is_prefix = (prompt := spec.prompt or "").endswith((" ", ":"))
        if is_prefix and not (template_columns(prompt) or table.find(prompt)):
            example = f"{prompt.rstrip()} {{{next(iter(table.columns))}}}"
            raise refuse("data.prompt", f"After a prefix, name the column: {quoted(example)}.")
        if spec.response is None or template_columns(spec.response) or spec.mix:
            return
        answers = table.named(spec.response, self._answer_key)
        if self._may_be_classes and not is_free_text(answers):
            raise NoTextLabelError
        roles = map(table.find, self.other_roles.values())
        if spec.prompt is None and (name := prompt_column(table, [answers, *roles])):
            self.spec = spec.model_copy(update={"prompt": name})

    def fit_label(self, examples: Seq2SeqExamples) -> tuple[LabelEncoder, str]:
        reason = "set by task.type"
        if self.context.request.kind == "auto":
            found = "the data has prompts and answers"
            if self._may_be_classes:
                found = f"{quoted(str(self.spec.label))} holds free text"
            reason = f"the model is an encoder-decoder, and {found}"
        return WrittenLabel(vocabulary=0), reason

    def select(
        self, examples: Seq2SeqExamples, label: LabelEncoder | None
    ) -> Selection[Seq2SeqExamples]:
        """Leave out the rows that lack a side."""
        self._texts[examples] = texts = _read_texts(examples, needs_prompts=False)
        whole = np.array([all(pair) for pair in texts])
        if not whole.any():
            raise refuse(str(examples.path), "No row has both a prompt and an answer.")
        if not whole.all():
            self.notices.append(
                f"Skipped {counted(int((~whole).sum()), 'row')} with an empty prompt or answer, "
                f"the first at {examples.place(int(whole.argmin()))}."
            )
        self._keys[examples] = np.array([prompt_keys(_asking(text))[0] for text, _ in texts])
        return Selection(examples, np.flatnonzero(whole))

    def fit(self, train: Selection[Seq2SeqExamples]) -> Seq2SeqFeatures:
        features = Seq2SeqFeatures(
            tokenizer=self._tokenizer(), prompt=self.spec.prompt, context=0, longest=0
        )
        pairs = self._tokenized(train, features)
        self._fitted_to = train, pairs
        model, sizes = self.context.chat_model, [max(map(len, pair)) for pair in pairs]
        context = choose_context(self.spec, model, sizes)
        if context < _SHORTEST_CONTEXT:
            raise refuse("data.context", f"It leaves no room. Give at least {_SHORTEST_CONTEXT}.")
        if model.longest and context > model.longest:
            raise refuse("data.context", f"The model reads at most {model.longest:,} tokens.")
        longest = min(context, max(len(prompt) for prompt, _ in pairs))
        return features.model_copy(update={"context": context, "longest": longest})

    def encode(
        self,
        chosen: Selection[Seq2SeqExamples],
        key: str,
        features: Seq2SeqFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        known = self._fitted_to[1] if self._fitted_to and self._fitted_to[0] is chosen else None
        pairs = self._fitting(known or self._tokenized(chosen, features), chosen, key, features)
        buckets, examples = buckets_for(pairs), chosen.examples
        # Evaluation takes rows as they come, so like lengths must lie together.
        places = np.argsort(bucket_numbers(pairs, buckets), kind="stable")
        parts = examples.parts_of(chosen.rows[places])
        if key == TRAIN:
            self._refuse_empty_parts(set(parts.tolist()))
        encoded: list[tuple[Source, str]] = []
        for part in np.unique(parts):
            own = [pairs[at] for at in places[parts == part]]
            rows = chosen.take(places[parts == part])
            encoded.append((Seq2SeqSource(own, buckets, rows.origins, rows.weights), _digest(own)))
        source, digest = encoded[0]
        if len(examples.layouts) > 1:
            weights = [part.weight for part in self.spec.parts.values()]
            source, digest = mixed(
                encoded, [weights[at] for at in np.unique(parts)], training=key == TRAIN
            )
        texts = self._texts[examples]
        if key != TRAIN:
            source.prompts = [
                ChatPrompt(_asking(texts[row][0]), texts[row][1], examples.place(row))
                for row in chosen.rows.tolist()
            ]
        elif not self.fitted:
            prompt, answer = map(quoted, texts[chosen.rows[0]])
            self.notices.append(
                f"The model reads {prompt} and learns to write {answer}, and so on."
            )
        return source, digest

    def explain_change(
        self, changed: list[str], found: Mapping[str, Seq2SeqExamples]
    ) -> Iterator[Problem]:
        for key in [TRAIN] if TRAIN in changed else changed:
            yield changed_data(key, "This gives other prompts or answers than those that", "them")

    def open_rows(self, path: Path, key: str, features: Seq2SeqFeatures) -> InputRows:
        table = self._lines(path, key) or super()._table(path, key)
        layout = find_layout(self._renamed(table), self.spec, key, needs_answers=False)
        examples = Seq2SeqExamples([layout], self.spec, 1)
        carried = {name: column.cells.to_pylist() for name, column in table.columns.items()}
        source = InputRows({}, lambda _: {}, table.lines, carried)
        source.prompts = [
            ChatPrompt(_asking(prompt), None, examples.place(row))
            for row, (prompt, _) in enumerate(_read_texts(examples, needs_prompts=True))
        ]
        return source

    def _table(self, path: Path, key: str) -> Table:
        if path not in self._tables:
            self._tables[path] = super()._table(path, key)
        return self._renamed(self._tables[path])

    def _renamed(self, table: Table) -> Table:
        return with_names(table, filter(None, (self.spec.prompt, self.spec.response)))

    def _examples(self, layouts: Sequence[ChatLayout]) -> Seq2SeqExamples:
        for layout in layouts:
            check_layout(layout, self.spec.response)
            refuse_rated_answers(layout)
            self._tell_unused(layout)
        return Seq2SeqExamples(layouts, self.spec, 1)

    def _tokenizer(self) -> Pretrained:
        model, name = self.context.chat_model, self.spec.tokenizer
        earlier = getattr(model.earlier, "tokenizer", None)
        if name == "auto" and isinstance(earlier, Pretrained):
            return earlier
        tokenizer = load_pretrained(str(model.name) if name == "auto" else name)
        if tokenizer.end is None:
            reason = "It has no end-of-text token, so an answer could not end."
            raise refuse("data.tokenizer", reason)
        return tokenizer

    def _tokenized(
        self, chosen: Selection[Seq2SeqExamples], features: Seq2SeqFeatures
    ) -> list[Pair]:
        texts = (self._texts[chosen.examples][row] for row in chosen.rows.tolist())
        return [(features.prompt_tokens(p), features.answer_tokens(a)) for p, a in texts]

    def _fitting(
        self,
        pairs: list[Pair],
        chosen: Selection[Seq2SeqExamples],
        key: str,
        features: Seq2SeqFeatures,
    ) -> list[Pair]:
        """Cut long texts, and tell of all that the model misses. A cut answer does not end."""
        context, unknown = features.context, features.tokenizer.unknown
        most = context - 1  # some decoders start with two tokens

        def tell(noun: str, what: str, flags: list[bool]) -> None:
            if any(flags):
                first = chosen.examples.place(int(chosen.rows[flags.index(True)]))
                count = f"{sum(flags):,} of {counted(len(flags), noun)}"
                self.notices.append(f"{key}: {count} {what}. The first is at {first}.")

        prompts, answers = zip(*pairs, strict=True)
        for noun, texts, room in (("prompt", prompts, context), ("answer", answers, most)):
            tell(noun, f"cut to {room:,} tokens (data.context)", [len(t) > room for t in texts])
            verb = "read" if noun == "prompt" else "write"
            lost = f"with characters that the tokenizer lacks, and the model cannot {verb}"
            tell(noun, lost, [unknown in t.tolist() for t in texts])
        return [(features.cut_prompt(prompt), answer[:most]) for prompt, answer in pairs]


def _asking(text: str) -> Conversation:
    return Conversation([message(USER, text)])


def _read_texts(examples: Seq2SeqExamples, needs_prompts: bool) -> list[tuple[str, str]]:
    problems, texts = Problems(), []
    for row in range(len(examples)):
        with examples.blaming(row, problems):
            texts.append(examples.texts(row))
            if needs_prompts and not texts[-1][0]:
                raise Malformed("Its prompt is empty.")
    problems.raise_if_any()
    return texts


def _digest(pairs: Sequence[Pair]) -> str:
    sides = [side for pair in pairs for side in pair]
    digest = hashlib.sha256(np.array([len(side) for side in sides], np.int64).data)
    digest.update(np.concatenate(sides).data)
    return digest.hexdigest()

"""Running text, cut into windows for a language model."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.tokenizers import make_tokenizer
from trainer.data.columns.tokens import NextToken, TextFeatures
from trainer.data.examples import Examples, LabelCells, Selection
from trainer.data.formats.documents.reading import BLOCK_BYTES
from trainer.data.formats.other_tasks import refuse_tagged_words
from trainer.data.formats.passage import Passage, read_passage
from trainer.data.holdout import Folds, Shares
from trainer.data.memory import check_memory
from trainer.data.readers.base import DataReader, changed_text
from trainer.data.sources import Source
from trainer.data.sources.arrays import ArraySource, ChainSource, InputRows
from trainer.data.sources.windows import TOKEN_BYTES, TokenStore
from trainer.data.splits import SPLIT_NAMES, TEST, TRAIN, VALID
from trainer.errors import Problem, refuse
from trainer.schema.data import TextSpec
from trainer.signature import INPUTS
from trainer.wording import counted


class RunningText(Examples):
    """Stretches of one text. It has no rows: its examples are windows, cut as it is encoded."""

    def __init__(self, *stretches: Passage) -> None:
        self.path, self.stretches = stretches[0].path, stretches

    def __len__(self) -> int:
        return 0


class RunningTextReader(DataReader[TextSpec, RunningText, TextFeatures]):
    """Holds out stretches of a text, as windows from all over it would overlap."""

    def read_training(self) -> Mapping[str, RunningText]:
        if self.spec.mix:
            raise refuse("data.mix", "The run began on one text. Keep it, or use a new run_dir.")
        return super().read_training()

    def read(self, path: Path, key: str) -> dict[str, RunningText]:
        if key == TRAIN:
            self.refuse_cell_keys()
            if self.spec.split_seed:
                reason = "It has no use here: a language model holds out the end of its text."
                raise refuse("data.split_seed", reason)
            if self.spec.text:
                raise refuse("data.text", f"It names a column, and {path.name} is plain text.")
            for role in self.other_roles:
                reason = "It names a column, and running text has none. Its end is held out."
                raise refuse(role, reason)
        passage = read_passage(self.spec, path, key, self.notices)
        if self.fitted is None or key not in SPLIT_NAMES:
            refuse_tagged_words(bytes(passage.utf8[:BLOCK_BYTES]), path, key)
        return {TRAIN: RunningText(passage)}

    def label_cells(self, examples: RunningText) -> LabelCells:
        raise NotImplementedError("the label is in the text")

    def fit_label(self, examples: RunningText) -> tuple[LabelEncoder, str]:
        return NextToken(vocabulary=0), "the data is text, with no data.label"

    def select(self, examples: RunningText, label: LabelEncoder | None) -> Selection[RunningText]:
        return Selection.all_of(examples)

    def hold_out(
        self, whole: Selection[RunningText], label: LabelEncoder | None, shares: Shares
    ) -> dict[str, Selection[RunningText]]:
        """Cut the test off the end, and then validation. A fold is one of equal stretches."""
        (rest,) = whole.examples.stretches
        end = length = rest.characters
        splits: dict[str, list[Passage]] = {}
        for key, share in ((TEST, shares.test), (VALID, shares.valid)):
            if share and isinstance(share, float):
                end -= round(share * length)
                if end < 2:
                    raise refuse(
                        key, "That leaves no text to train on. Lower data.valid or data.test."
                    )
                rest, *splits[key] = rest.cut(end)
        train = [rest]
        if isinstance(folds := shares.valid, Folds):
            if end < 2 * folds.count:
                raise refuse(
                    "data.folds", f"{end:,} characters are too few for {folds.count} folds."
                )
            start, stop = (end * at // folds.count for at in (folds.held_out, folds.held_out + 1))
            rest, after = rest.cut(stop)
            before, *splits[VALID] = rest.cut(start)
            train = [stretch for stretch in (before, after) if len(stretch.utf8)]
        by_key = {TRAIN: train, **splits}
        return {key: Selection.all_of(RunningText(*each)) for key, each in by_key.items()}

    def fit(self, train: Selection[RunningText]) -> TextFeatures:
        blocks = chain.from_iterable(stretch.blocks() for stretch in train.examples.stretches)
        return TextFeatures(
            tokenizer=make_tokenizer(self.spec, blocks), lengths=[self.spec.context]
        )

    def encode(
        self,
        chosen: Selection[RunningText],
        key: str,
        features: TextFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        cut = [self._windows(stretch, key, features) for stretch in chosen.examples.stretches]
        if len(cut) == 1:
            return cut[0]
        sources, digests = zip(*cut, strict=True)
        return ChainSource(sources), hashlib.sha256("".join(digests).encode()).hexdigest()

    def explain_change(
        self, changed: list[str], found: Mapping[str, RunningText]
    ) -> Iterator[Problem]:
        return changed_text(changed)

    def open_rows(self, path: Path, key: str, features: TextFeatures) -> InputRows:
        raise refuse(key, "A language model continues a prompt, and has no rows to predict.")

    def _windows(self, passage: Passage, key: str, features: TextFeatures) -> tuple[Source, str]:
        context, tokenizer, unknown = features.inputs.length, features.tokenizer, 0
        # Held-out windows never overlap, so that each token is scored once.
        stride = context if key != TRAIN or self.spec.stride == "auto" else self.spec.stride
        fewest = passage.characters // (1 if tokenizer.type == "characters" else 4)
        # A window has a line's number, and a place in each epoch's order.
        check_memory(TOKEN_BYTES * fewest + 12 * fewest // stride, passage.path, key)
        with closing(TokenStore()) as store:
            for tokens in features.encode_blocks(passage.blocks()):
                if not store.count and tokenizer.start not in (None, *tokens[:1].tolist()):
                    store.append(np.array([tokenizer.start], np.int32))
                store.append(tokens)
                unknown += int(np.count_nonzero(tokens == tokenizer.unknown))
            if store.count < 2:
                found = counted(store.count, "token")
                raise refuse(
                    key, f"It gives {found} of {passage.path.name}; a language model needs 2."
                )
            windows = store.windows(context, stride)
        if unknown:
            self.notices.append(
                f"{key} has {counted(unknown, 'token')} that the tokenizer does not know."
            )
        lines = passage.first_lines(len(windows[INPUTS]), stride, store.count)
        return ArraySource(windows, lines), store.digest.hexdigest()

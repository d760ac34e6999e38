"""Chooses the documents of each split by a hash of their text, which copies share."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer.data.corpus.token_file import Index, TokenFile
from trainer.data.holdout import Folds, Shares
from trainer.data.sources.shuffle import Words, hashed
from trainer.data.splits import TEST, TRAIN, VALID
from trainer.errors import refuse

_END = 2**63
_MOST_COUNTED = 2**16


@dataclass(frozen=True)
class Corpus:
    """The tokenized documents at the path that config `key` names."""

    key: str
    path: Path
    chunks: list[TokenFile]
    tokens: int
    alphabet: set[str]
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class Documents:
    """Those of a corpus whose rank lies in some ranges. A rank is a hash of text and seed."""

    corpus: Corpus
    seed: int = 0
    ranges: tuple[tuple[int, int], ...] = ((0, _END),)
    excluded: Words = field(default_factory=lambda: np.zeros(0, np.uint64))
    """The sorted hashes of texts that are left out all the same."""

    def chosen(self, index: Index) -> NDArray[np.bool_]:
        """Which of some documents of the corpus are among these."""
        texts, chosen = index["text"], np.zeros(len(index), bool)
        ranks = _ranks(self.seed, texts)
        for low, high in self.ranges:
            chosen |= (ranks >= low) & (ranks < high)
        if len(self.excluded):
            chosen &= self.excluded.take(self.excluded.searchsorted(texts), mode="clip") != texts
        return chosen

    def texts(self) -> Iterator[Words]:
        """The hashes of their texts, a chunk at a time."""
        for index in map(TokenFile.index, self.corpus.chunks):
            yield index["text"][self.chosen(index)]

    def without(self, held_out: list["Documents"]) -> "Documents":
        """These, less the copies of documents that other corpora or files hold out."""
        texts = [part for each in held_out if self._may_share(each) for part in each.texts()]
        return replace(self, excluded=np.unique(np.concatenate([self.excluded, *texts])))

    def _may_share(self, other: "Documents") -> bool:
        pairs = ((own, theirs) for own in self.ranges for theirs in other.ranges)
        return any(max(a[0], b[0]) < min(a[1], b[1]) for a, b in pairs)


def divide(corpus: Corpus, shares: Shares, seed: int) -> dict[str, Documents]:
    """Cut the ranks into test, validation and training. Each share gets a document at least."""
    few = _few_ranks(corpus, seed)
    count = _END if few is None else len(few)
    folds = shares.valid if isinstance(shares.valid, Folds) else None
    test, valid = (
        max(1, round(share * count)) if isinstance(share, float) and share else 0
        for share in (shares.test, shares.valid)
    )
    if count - test - valid < (folds.count if folds else 1):
        raise refuse(
            corpus.key,
            f"{corpus.path} has too few different documents to hold some out and train on the rest"
            f"{'' if few is None else f': {count:,}'}. Lower data.valid, data.test or data.folds, "
            "or name a file for data.valid.",
        )
    start, stop = test, test + valid
    if folds:
        places = (folds.held_out, folds.held_out + 1)
        start, stop = (test + (count - test) * at // folds.count for at in places)

    def bound(place: int) -> int:
        return place if few is None or not place else int(few[place]) if place < count else _END

    cuts = {TEST: [(0, test)], VALID: [(start, stop)], TRAIN: [(test, start), (stop, count)]}
    return {
        key: Documents(corpus, seed, ranges)
        for key, places in cuts.items()
        if (ranges := tuple((bound(low), bound(high)) for low, high in places if low < high))
    }


def _ranks(seed: int, texts: Words) -> Words:
    return hashed(seed, 0, texts) >> np.uint64(1)


def _few_ranks(corpus: Corpus, seed: int) -> Words | None:
    """The different ranks in order, if they are so few that a share must be counted out."""
    texts: set[int] = set()
    for chunk in corpus.chunks:
        texts.update(chunk.index()["text"].tolist())
        if len(texts) > _MOST_COUNTED:
            return None
    return np.sort(_ranks(seed, np.fromiter(texts, np.uint64)))

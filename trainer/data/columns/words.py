"""Free text as TF-IDF weights of its words, its pairs of words and the pieces of its words."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, model_validator

from trainer.data.cells import Column, Indices, are_missing, evenly
from trainer.data.columns.base import EMPTY, Encoded, Encoder, Fitting, LeftOut
from trainer.data.columns.category import MAX_CATEGORIES, mostly_unique
from trainer.data.parsing.categories import commonest_first
from trainer.data.parsing.dates import CellReader
from trainer.signature import Block
from trainer.wording import counted, quoted

MAX_TERMS = 4096
MAX_CHARACTERS = 1_000_000

# Inputs are dense, so a longer table gets fewer terms.
_VALUES = 2**26
_FEWEST_TERMS = 64
_CHARACTERS_FITTED = 2_000_000
_FEWEST_TEXTS_FITTED = 500
_TERMS_COUNTED = 2_000_000
_CHARACTERS_AT_ONCE = 2**20
_PIECE = 3
_MOST_SHOWN = 8
_WORDS_IN_TEXT = 2.5
# Scripts that put no spaces between words, which are about two characters long.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{2}"
_LONGEST_CACHED = 64
_TYPESET = {"[\u2018\u2019]": "'", "[\u201c\u201d]": '"', "[\u2010-\u2015]": "-"}
"""Signs that a word processor or a phone puts in place of the typed ones."""


class WordsEncoder(Encoder):
    """An input for each term: `(1 + log count) * weight`, with each row scaled to length 1."""

    title: ClassVar[str] = "text"
    type: Literal["words"] = "words"
    column: str
    terms: list[str] = Field(min_length=1)
    """`<card>` is a word, `my card` a pair, and `<ca` a piece that begins a word."""
    weights: list[float]
    """Each term's inverse document frequency."""
    characters: int = Field(ge=1)
    """Of each text; the rest is not read."""

    @model_validator(mode="after")
    def _a_weight_for_each_term(self) -> Self:
        if len(self.weights) != len(self.terms):
            raise ValueError("terms and weights differ in number")
        return self

    @classmethod
    def fit(cls, column: Column, rows: Indices) -> Self:
        """Keeps the terms that are in the most texts. One of `rows` must not be missing."""
        texts = _sample(column.cells.take(rows))
        texts_with: Counter[str] = Counter()
        for words in _words(texts, MAX_CHARACTERS):
            texts_with.update(set(_terms(words)))
            if len(texts_with) > _TERMS_COUNTED:
                kept = commonest_first(texts_with)[: _TERMS_COUNTED // 4]
                texts_with = Counter({term: texts_with[term] for term in kept})
        width = min(MAX_TERMS, max(_FEWEST_TERMS, _VALUES // len(rows)))
        repeated = Counter({term: count for term, count in texts_with.items() if count > 1})
        terms = sorted(commonest_first(repeated or texts_with)[:width])
        weights = [round(1 + math.log(len(texts) / texts_with[term]), 4) for term in terms]
        return cls(column=column.name, terms=terms, weights=weights, characters=MAX_CHARACTERS)

    @property
    def blocks(self) -> list[Block]:
        return [Block("words", len(self.terms))]

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        index = {term: at for at, term in enumerate(self.terms)}
        weights = np.array(self.weights)
        unread = []
        for row, words in enumerate(_words(column.cells, self.characters)):
            if not weigh(words, index, weights, out[:, row]) and words:
                unread.append(row)
        cut = np.flatnonzero(np.asarray(pc.utf8_length(column.cells)) > self.characters).tolist()
        findings = {
            f"cut to {self.characters:,} characters": cut,
            "with no word known from training, and read as empty": unread,
        }
        told = "; ".join(
            f"{counted(len(rows), 'text')} {what} (first on {column.where(rows[0])})"
            for what, rows in findings.items()
            if rows
        )
        return f"{column.path.name}, column {quoted(column.name)}: {told}." if told else None

    def show(self, inputs: Encoded) -> str:
        heaviest = np.argsort(-inputs, kind="stable")[:_MOST_SHOWN]
        return ", ".join(self.terms[at] for at in heaviest if inputs[at])

    def leak_views(self, inputs: Encoded) -> list[NDArray[Any]]:
        return []


def weigh(words: list[str], index: dict[str, int], weights: NDArray[Any], out: Encoded) -> bool:
    """Fill in one text's inputs, and tell whether any of its terms is in `index`."""
    if found := Counter(index[term] for term in _terms(words) if term in index):
        places = list(found)
        values = (1 + np.log(list(found.values()))) * weights[places]
        out[places] = values / np.sqrt(np.square(values).sum())
    return bool(found)


def suits(column: Column, fitting: Fitting) -> bool:
    """Whether the cells are sentences, and too many to be categories."""
    texts = list(fitting.value_counts(column))
    if len(texts) <= MAX_CATEGORIES and not mostly_unique(column, fitting):
        return False
    words = pc.add(*(pc.count_substring_regex(texts, word) for word in (r"\S+", _UNSPACED)))
    return bool(pc.mean(words).as_py() >= _WORDS_IN_TEXT)


def fit(column: Column, fitting: Fitting, declared: bool) -> WordsEncoder | LeftOut:
    filled = column.present()[fitting.rows].any()
    return WordsEncoder.fit(column, fitting.rows) if filled else EMPTY


def _sample(cells: pa.StringArray) -> pa.StringArray:
    """Texts from all over the column, few enough that their terms can be counted in memory."""
    texts = cells.filter(~are_missing(cells))
    characters = np.asarray(pc.utf8_length(texts)).clip(max=MAX_CHARACTERS).sum()
    most = max(_FEWEST_TEXTS_FITTED, len(texts) * _CHARACTERS_FITTED // int(characters))
    return texts.take(evenly(np.arange(len(texts)), most))


def _words(cells: pa.StringArray, characters: int) -> Iterator[list[str]]:
    """Each text's words in lower case. A sign, such as `?` or an emoji, is a word of its own."""
    step = max(1, _CHARACTERS_AT_ONCE * len(cells) // max(1, cells.nbytes))
    for start in range(0, len(cells), step):
        texts = cells[start : start + step]
        texts = pc.if_else(are_missing(texts), "", pc.utf8_slice_codeunits(texts, 0, characters))
        texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
        for typeset, typed in _TYPESET.items():
            texts = pc.replace_substring_regex(texts, typeset, typed)
        # Python's own patterns would also cut at the vowel marks of Hindi or Thai.
        spaced = pc.replace_substring_regex(texts, r"([^\pL\pM\pN\s])", r" \1 ")
        yield from (text.split() for text in spaced.to_pylist())


def _terms(words: list[str]) -> Iterator[str]:
    for word in words:
        yield from _cached_pieces(word) if len(word) <= _LONGEST_CACHED else _pieces(word)
    yield from map(" ".join, pairwise(words))


def _pieces(word: str) -> tuple[str, ...]:
    """The word and its pieces, which match across endings and typos, and where no spaces are."""
    whole = f"<{word}>"
    if len(whole) <= _PIECE:
        return (whole,)
    return (whole, *(whole[at : at + _PIECE] for at in range(len(whole) - _PIECE + 1)))


_cached_pieces = lru_cache(maxsize=2**14)(_pieces)

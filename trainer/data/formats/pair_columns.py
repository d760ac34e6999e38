"""The column names by which a table is known to hold pairs of texts."""

import re
from collections.abc import Iterable

from trainer.data.spelling import name_key

_NUMBERED = ("sentence", "sent", "text", "question")
_PAIRS = (
    *((stem + a, stem + b) for stem in _NUMBERED for a, b in ("12", "ab")),
    *((first, second) for first in ("anchor", "query") for second in ("positive", "pos")),
    *(("query", second) for second in ("document", "passage")),
)
_SCORE = re.compile(r"(?:similarity|relatedness|relevance)(?:score)?|score|sim")
_LABEL = re.compile(r"(?:gold)?labels?|target|class|y|isduplicate")
_CORPUS = "text"
_WRITTEN = {"summary", "translation"}
_NEGATIVE = re.compile(r"(?:hard)?neg(?:ative)?s?\d*")


def named_pair(columns: Iterable[str]) -> tuple[str, str] | None:
    """The first and the second column of texts, if they have usual names."""
    by_key = {name_key(name): name for name in columns}
    return next(((by_key[a], by_key[b]) for a, b in _PAIRS if {a, b} <= by_key.keys()), None)


def is_score(name: str) -> bool:
    return bool(_SCORE.fullmatch(name_key(name)))


def is_label(name: str) -> bool:
    """Whether a column is named as a label that may hold classes, and so is no sure score."""
    return bool(_LABEL.fullmatch(name_key(name)))


def is_negative(name: str) -> bool:
    return bool(_NEGATIVE.fullmatch(name_key(name)))


def names_text_pairs(columns: Iterable[str]) -> bool:
    """Whether columns of these names hold scored or positive pairs, and nothing else to learn."""
    names = list(columns)
    keys = set(map(name_key, names))
    if not named_pair(names) or _CORPUS in keys:
        return False
    return any(map(is_score, names)) or not (any(map(is_label, names)) or keys & _WRITTEN)

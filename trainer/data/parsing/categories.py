"""Reads a column's text as categories."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from trainer.data.cells import MISSING, Column, Indices
from trainer.data.spelling import value_key
from trainer.wording import quoted

ABSENT = -1
UNKNOWN = -2

_FEWEST_ROWS = 3
_MISSING_WORDS = list(filter(str.isalpha, MISSING))
_CODE = re.compile(r"[A-Z][A-Z\d]{1,4}")
_CODE_LIKE_NA = re.compile(r"[A-Z]{2}|EMEA|APAC|LATAM")


def count_values(column: Column, rows: Indices, verbatim: bool = False) -> Counter[str]:
    """How often each text occurs in these rows, missing cells aside.

    If `verbatim`, only an empty cell is missing. Among codes, `NA` is one more in any case.
    """
    tally = column.cells.take(rows).value_counts()
    counts: Counter[str] = Counter()
    for text, count in zip(tally.field(0).to_pylist(), tally.field(1).to_pylist(), strict=True):
        counts[unicodedata.normalize("NFC", text)] += count
    for text in [""] if verbatim else set(MISSING) - codes_like_missing(counts):
        del counts[text]
    return counts


def codes_like_missing(texts: Collection[str]) -> set[str]:
    """`NA`, if it stands among codes such as `EU` and `AS`; else nothing."""
    if "NA" not in texts or "YES" in texts:
        return set()
    others = [text for text in texts if text not in MISSING]
    codes = list(filter(_CODE.fullmatch, others))
    alike = len(codes) >= 0.9 * len(others) and any(map(_CODE_LIKE_NA.fullmatch, codes))
    return {"NA"} if alike else set()


def common_missing_words(column: Column, rows: Indices, counts: Counter[str]) -> Counter[str]:
    """Words such as `null` that `counts` took for missing cells, but are as common as a value."""
    verbatim = count_values(column, rows, verbatim=True)
    least = max(_FEWEST_ROWS, verbatim.total() * max(0.05, 0.5 / (len(counts) + 1)))
    common = (word for word in _MISSING_WORDS if verbatim[word] >= least and word not in counts)
    return Counter({word: verbatim[word] for word in common})


def commonest_first(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))


def merge_spellings(column: Column, counts: Counter[str], notices: list[str]) -> Counter[str]:
    """Counts `male` and `Male.` under whichever is commonest."""
    usual: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for text in commonest_first(counts):
        merged[usual.setdefault(value_key(text), text)] += counts[text]
    if others := [text for text in counts if text not in merged]:
        more = f", and likewise {len(others) - 1:,} more" if len(others) > 1 else ""
        notices.append(
            f"Column {quoted(column.name)}: {quoted(others[0])} is read as "
            f"{quoted(usual[value_key(others[0])])}{more}. To keep spellings apart, "
            f"{declaring(column, 'category')}."
        )
    return merged


def look_up(column: Column, known: Sequence[str]) -> Indices:
    """Each cell's index in `known`, or ABSENT, or UNKNOWN."""
    exact = {text: at for at, text in enumerate(known)}
    alike = defaultdict(list)
    for at, text in enumerate(known):
        alike[value_key(text)].append(at)

    def index(text: str) -> int:
        if (at := exact.get(unicodedata.normalize("NFC", text))) is not None:
            return at
        if text in MISSING:
            return ABSENT
        candidates = alike.get(value_key(text), [])
        return candidates[0] if len(candidates) == 1 else UNKNOWN

    texts, which = column.distinct()
    return np.array([index(text) for text in texts.to_pylist()], dtype=np.int64)[which]


def declaring(column: Column, kind: str) -> str:
    """The advice to declare a column's kind."""
    if column.name.replace("-", "_").isidentifier() and column.name.isascii():
        return f"set data.columns.{column.name}={kind}"
    return f"put {quoted(column.name)}: {kind} under data.columns"

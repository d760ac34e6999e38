"""Reads a column's text as ids, and tells numerals that are ids from measurements."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Column, Indices, as_mask

WHOLE = r"-?\d{1,18}(?:\.0+)?"

_ID_WORDS = frozenset({"id", "uid", "code", "key", "sku", "zip", "zipcode", "postcode", "fips"})
_ENTITIES = frozenset(
    {
        *("user", "customer", "client", "member", "account", "person", "employee", "patient"),
        *("item", "product", "article", "movie", "song", "book", "ad", "brand", "category"),
        *("store", "shop", "seller", "merchant", "vendor", "supplier", "device", "site"),
    }
)
_JOINED_ID = re.compile(f"({'|'.join(sorted(_ENTITIES))})id")
_MEASURES = frozenset(
    {
        *("time", "timestamp", "date", "year", "month", "week", "day", "hour", "minute", "second"),
        *("age", "count", "total", "amount", "price", "cost", "score", "size", "weight", "rank"),
    }
)

_UNEVEN = 0.15
"""The largest gap between the rows' distribution and an even one, as Kolmogorov measures it."""
_OVERDISPERSED = 2.0
"""The variance of the numbers' frequencies over their mean, which chance alone leaves at 1."""
_ALIKE = 0.25
"""The correlation of the frequencies of neighbouring numbers."""


def distinct_ids(column: Column) -> tuple[pa.StringArray, Indices]:
    """Each different cell as an id, and which of them each row has. Two may be the same id.

    `12.0` is `12`, as a missing cell makes many programs write whole numbers so.
    """
    texts, indices = column.distinct()
    if column.typed and (long := as_mask(pc.match_substring(texts, "e+"))).any():
        texts = _replaced(texts, long, [f"{float(t):.0f}" for t in texts.filter(long).to_pylist()])
    if pc.any(pc.ends_with(texts, ".0")).as_py() or pc.any(pc.ends_with(texts, ".00")).as_py():
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1")
    if (foreign := ~as_mask(pc.string_is_ascii(texts))).any():
        composed = [unicodedata.normalize("NFC", t) for t in texts.filter(foreign).to_pylist()]
        texts = _replaced(texts, foreign, composed)
    return pc.replace_substring(texts, "\n", " "), indices.astype(np.int64)


def _replaced(texts: pa.StringArray, where: np.ndarray, new: list[str]) -> pa.StringArray:
    return pc.replace_with_mask(texts, pa.array(where), pa.array(new, texts.type))


def is_named_as_ids(name: str) -> bool:
    """Whether a column's name says that it holds ids, as `user_id`, `zipCode` and `store` do."""
    words = _words(name) or [""]
    said = words[0] == "id" or words[-1] in _ID_WORDS or _JOINED_ID.fullmatch(words[-1])
    return bool(said or (len(words) == 1 and words[0] in _ENTITIES)) and not is_a_measure(name)


def is_a_measure(name: str) -> bool:
    """Whether a column's name speaks of a time or an amount."""
    return any(word.removesuffix("s") in _MEASURES for word in _words(name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def are_spread_as_ids(numbers: Indices) -> bool:
    """Whether whole numbers occur as ids do, and not as measurements.

    Ids lie evenly over their range. Some are far commoner than others, whatever their neighbours
    are. A measurement thins out towards an end, and near values are about as common.
    """
    values, counts = np.unique(numbers, return_counts=True)
    steps = (values - values[0]) // np.gcd.reduce(np.diff(values))
    span, total = float(steps[-1] + 1), float(counts.sum())
    uneven = np.abs(np.cumsum(counts) / total - (steps + 1) / span).max()
    # Over every number in the range, those that never occur included.
    dispersion = np.square(counts, dtype=np.float64).sum() / total - total / span
    logs = np.log(counts) - np.log(counts).mean()
    alike = (logs[1:] * logs[:-1]).sum() / max(np.square(logs).sum(), 1e-9)
    return bool(uneven < _UNEVEN and dispersion > _OVERDISPERSED and alike < _ALIKE)

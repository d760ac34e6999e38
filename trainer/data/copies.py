"""Finds the copies among examples: those with equal inputs, whatever their labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.cells import Floats, Indices
from trainer.data.splits import SPLIT_NAMES, TRAIN, VALID

Values: TypeAlias = NDArray[Any] | pa.Array
"""One input of every example: numbers, or else texts or hashes."""

_UNEXPLAINED = 0.2
"""The share of the repeats that chance may leave unexplained, as columns do depend on others."""
_COMMON = 0.1
"""A number in this share of the examples is a usual one, such as zero, however fine the scale."""


def number_copies(columns: Iterable[Values], count: int) -> Indices:
    """Give each example a number that it shares with its copies alone.

    They count from 0, in order of first appearance. No column is drawn once all examples differ.
    """
    groups = None
    for values in columns:
        codes, distinct = _encode(values)
        groups = codes if groups is None else _encode(groups * len(distinct) + codes)[0]
        if not has_copies(groups):
            break
    return np.arange(count) if groups is None else groups


def join_groups(first: Indices, second: Indices) -> Indices:
    """Number the smallest groups that divide no group of either numbering."""
    return connected_parts(first, second + first.max() + 1)


def connected_parts(one: Indices, other: Indices) -> Indices:
    """Number the edges between these nodes by the connected part of the graph that they are in."""
    parents = list(range(int(max(one.max(), other.max())) + 1))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = node = parents[parents[node]]
        return node

    for a, b in zip(one.tolist(), other.tolist(), strict=True):
        parents[root(a)] = root(b)
    return number_copies([np.array([root(node) for node in one.tolist()])], len(one))


def has_copies(groups: Indices) -> bool:
    return bool(groups.max(initial=-1) < len(groups) - 1)


def first_of_each(groups: Indices) -> Indices:
    """Where each different number first appears, in ascending order."""
    first = np.full(int(groups.max()) + 1, len(groups))
    np.minimum.at(first, groups, np.arange(len(groups)))
    return np.sort(first[first < len(groups)])


def repeat_by_chance(groups: Indices, chances: Iterable[Floats] | None = None) -> bool:
    """Whether the inputs take so few values that new examples will repeat them as well.

    That is so if an example recurs, on average, as often as there are different ones. It is also so
    if about as many examples would have a copy were each column shuffled on its own. `chances`
    has `chance_of_each` for the columns, or for a sample of their rows. Pictures have no columns.
    """
    sizes = np.bincount(groups)
    if len(sizes) ** 2 <= len(groups):
        return True
    if chances is None:
        return False
    observed = int(sizes[sizes > 1].sum())
    expected_copies = np.array(len(groups) - 1.0)
    for chance in chances:
        expected_copies = expected_copies * chance
        expected = len(groups) * float(-np.expm1(-expected_copies).mean())
        # Repeats come in pairs, so their variance is twice their number.
        if observed - expected > max(_UNEXPLAINED * observed, 3 * math.sqrt(2 * expected)):
            return False
    return True


def chance_of_each(values: Values) -> Floats:
    """The probability that a new example has the same value."""
    codes, distinct = _encode(values)
    shares = np.bincount(codes) / len(codes)
    if pa.types.is_floating(distinct.type):
        # The closest two numbers show how many more could lie between any others.
        gaps = np.diff(np.sort(np.asarray(distinct)))
        if len(gaps := gaps[np.isfinite(gaps)]):
            shares = np.where(shares < _COMMON, shares * gaps.min() / np.median(gaps), shares)
    return shares[codes]


def count_seen(sets: Mapping[str, Iterable[Values]], notices: list[str]) -> dict[str, int]:
    """For each held-out set, how many of its examples are training examples too.

    `sets` has the columns of each, by config key.
    """
    columns = zip(*sets.values(), strict=True)
    if len(sets) == 1 or (first := next(columns, None)) is None:
        return {}
    sizes = dict(zip(sets, map(len, first), strict=True))
    groups = number_copies(map(_join, chain([first], columns)), sum(sizes.values()))
    by_set = dict(zip(sizes, np.split(groups, np.cumsum([*sizes.values()])[:-1]), strict=True))
    trained_on = np.zeros(len(groups), np.bool_)
    trained_on[by_set.pop(TRAIN)] = True
    seen = {key: int(trained_on[own].sum()) for key, own in by_set.items()}
    notices += [_describe_seen(count, sizes[key], key) for key, count in seen.items() if count]
    return seen


def count_seen_across(folds: Indices, columns: Iterable[Values], notices: list[str]) -> int:
    """Count the examples that have a copy in another fold."""
    groups = number_copies(columns, len(folds))
    has_other_fold = np.bincount(groups, folds != folds[first_of_each(groups)][groups]) > 0
    if seen := int(has_other_fold[groups].sum()):
        notices.append(_describe_seen(seen, len(folds), VALID))
    return seen


def _describe_seen(count: int, size: int, key: str) -> str:
    return (
        f"{count:,} of the {size:,} {SPLIT_NAMES[key]} examples "
        f"{'is also a training example' if count == 1 else 'are also training examples'}, "
        "so the score may be better than on new data."
    )


def describe_copies(groups: Indices) -> str:
    """The notice that copies are kept in one split."""
    copies = len(groups) - int(groups.max()) - 1
    return (
        f"{copies:,} of {len(groups):,} examples {'repeats' if copies == 1 else 'repeat'} the "
        "inputs of another. Copies are kept in one split."
    )


def comparable_texts(cells: pa.Array) -> pa.Array:
    """Normalize texts, so that letter case and spacing make no difference."""
    return pc.binary_join(pc.utf8_split_whitespace(pc.utf8_lower(cells)), " ").cast(
        pa.large_string()
    )


def hash_rows(blocks: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    """A hash of the bytes of each example, along the first axis of the blocks."""
    hashes = []
    for block in blocks:
        content = np.ascontiguousarray(block).reshape(len(block), -1).view(np.uint8)
        words = np.pad(content, ((0, 0), (0, -content.shape[1] % 8))).view(np.uint64)
        words += mix_bits(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
        hashes.append(mix_bits(words).sum(axis=1))
    return np.concatenate(hashes)


def comparable_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Normalize floats to one pattern of bits for zero, and one for NaN."""
    return np.where(np.isnan(values), np.nan, values + 0.0) if values.dtype.kind == "f" else values


def _join(parts: Sequence[Values]) -> Values:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def _encode(values: Values) -> tuple[Indices, pa.Array]:
    """Each value's index among the distinct ones, and those."""
    if isinstance(values, np.ndarray):
        values = pa.array(comparable_numbers(values))
    encoded = values.dictionary_encode()
    return np.asarray(encoded.indices, np.int64), encoded.dictionary


def mix_bits(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state

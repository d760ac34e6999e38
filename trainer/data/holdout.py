"""Chooses the held-out examples. It needs only their labels, groups and times, and no inputs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Floats, Indices, Mask
from trainer.data.copies import mix_bits
from trainer.data.examples import E, Selection
from trainer.data.parsing.times import read_times
from trainer.data.spelling import value_key
from trainer.data.splits import TEST, TRAIN, VALID
from trainer.errors import refuse
from trainer.schema.data.base import USUAL_FOLDS, BaseDataSpec

SplitRows = tuple[Indices, ...]
"""The training, validation and test rows, each ascending. For all folds, then those of each."""

_TRAIN, _VALID, _TEST, _UNUSED, _FIRST_FOLD = range(5)
_LARGE_SHARE = 0.05
_LARGE_FACTOR = 4


@dataclass(frozen=True)
class Folds:
    """Validation on one of `count` folds."""

    count: int
    held_out: int


@dataclass(frozen=True)
class AllFolds:
    """Validation on each fold. With no `count`, the usual number, or as many as there can be."""

    count: int | None


class Shares(NamedTuple):
    """How much of `data.path` is held out. A split that is given as a file takes none."""

    valid: float | Folds | AllFolds
    test: float


def hold_out(
    spec: BaseDataSpec, whole: Selection[E], strata: Indices, shares: Shares
) -> dict[str, Selection[E]]:
    """Divide examples by time, by group or at random. A split with no example is left out."""
    if spec.time:
        assert not isinstance(shares.valid, AllFolds)  # the schema refuses it
        splits = split_times(_times(whole, spec.time), shares.valid, shares.test)
    elif spec.group:
        splits = split_groups(_groups(whole, spec.group), strata, *shares, spec.split_seed)
    elif whole.copies is not None:
        splits = split_copies(whole.copies, strata, *shares, spec.split_seed)
    else:
        splits = split_rows(strata, *shares, spec.split_seed)
    by_key = zip((TRAIN, VALID, TEST), splits, strict=False)
    chosen = {key: whole.take(places) for key, places in by_key if len(places)}
    if folds := splits[3:]:
        numbers = np.empty(len(whole.rows), np.int64)
        for number, places in enumerate(folds):
            numbers[places] = number
        chosen[TRAIN] = replace(chosen[TRAIN], folds=numbers[splits[0]])
    return chosen


def _times(whole: Selection[E], name: str) -> Floats:
    column, reader = whole.examples.column(name, "data.time")
    times = read_times(column, reader)
    column.require(np.isnan(times), whole.rows, "data.time")
    return times[whole.rows]


def _groups(whole: Selection[E], name: str) -> Indices:
    """Number the groups from 0 by their first rows, so that spelling makes no difference."""
    column, _ = whole.examples.column(name, "data.group")
    column.require(column.matches(""), whole.rows, "data.group")
    texts, indices = column.take(whole.rows).distinct()
    numbers: dict[str, int] = {}
    groups = [numbers.setdefault(value_key(text), len(numbers)) for text in texts.to_pylist()]
    return np.array(groups, dtype=np.int64)[indices]


def split_rows(
    strata: Indices, valid: float | Folds | AllFolds, test: float, seed: int
) -> SplitRows:
    """Split at random, with each stratum in proportion. By fractions, each keeps a training row.

    The two held-out sets are taken from opposite ends of one order, so neither's size moves the
    other.
    """
    total = len(strata)
    order, middle = _spread(strata, seed)
    order = order[~middle]
    fraction = 0.0 if isinstance(valid, Folds | AllFolds) else valid
    valid_size, test_size = (
        max(1, round(part * total)) if part else 0 for part in (fraction, test)
    )
    if valid_size + test_size > len(order):
        raise refuse(
            "data.valid" if fraction else "data.test",
            f"Holding out {valid_size + test_size:,} of {total:,} rows leaves too few to train on: "
            f"at most {len(order):,} can be spared. Lower data.valid or data.test, or add rows.",
        )
    roles = _take_ends(order, total, valid_size, test_size)
    if isinstance(valid, Folds | AllFolds):
        _deal_folds(roles, valid, np.lexsort((_random_keys(total, seed), strata)), "rows")
    return _rows_by_split(roles)


def split_groups(
    groups: Indices, strata: Indices, valid: float | Folds | AllFolds, test: float, seed: int
) -> SplitRows:
    """Split whole groups, which are numbered from 0. A group's stratum is that of its first row."""
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    order, _ = _spread(strata[first_rows], seed)
    counts = _held_out_counts(sizes[order], len(groups), valid, test)
    _check_some_remain(len(sizes), sum(counts), "data.group", "groups")
    roles = _take_ends(order, len(sizes), *counts)
    if isinstance(valid, Folds | AllFolds):
        alike = np.lexsort((_random_keys(len(sizes), seed), -sizes, strata[first_rows]))
        _deal_folds(roles, valid, alike, "groups")
    return _rows_by_split(roles[groups])


def split_copies(
    groups: Indices, strata: Indices, valid: float | Folds | AllFolds, test: float, seed: int
) -> SplitRows:
    """Split as `split_rows` does, keeping together an example's copies, which share a number."""
    sizes = np.bincount(groups)
    own = np.empty(len(sizes), np.int64)
    own[groups] = strata
    order, middle = _spread(own, seed)
    usual = np.bincount(own, sizes)[own] / np.bincount(own)[own]
    # An example that is very common, such as a blank one, would crowd out a held-out set.
    large = (sizes > _LARGE_SHARE * len(groups)) & (sizes > _LARGE_FACTOR * usual)
    order = order[~middle & ~large[order]]
    counts = _held_out_counts(sizes[order], int(sizes[~large].sum()), valid, test)
    if sum(counts) > len(order):
        raise refuse(
            "data.valid" if counts[0] else "data.test",
            f"The {len(groups):,} examples are copies of only {len(sizes):,}, too few to hold some "
            "out and train on every class. Lower data.valid or data.test, or add examples.",
        )
    roles = _take_ends(order, len(sizes), *counts)
    if isinstance(valid, Folds | AllFolds):
        alike = np.lexsort((_random_keys(len(sizes), seed), -sizes, own))
        _deal_folds(roles, valid, alike, "different rows")
    return _rows_by_split(roles[groups])


def split_times(times: Floats, valid: float | Folds, test: float) -> SplitRows:
    """Split by time: training, then validation, then the test. No moment is divided.

    For k folds, the time before the test is cut into k + 1 stretches. A fold validates on one,
    and trains on all that came before it.
    """
    _, moments, sizes = np.unique(times, return_inverse=True, return_counts=True)
    end = len(sizes) - _nearest_count(sizes[::-1], test * len(times))
    roles = np.full(len(sizes), _UNUSED, np.int16)
    roles[end:] = _TEST
    if isinstance(valid, Folds):
        _check_some_remain(end, valid.count, "data.time", "moments")
        edges = [0]
        for left in range(valid.count + 1, 1, -1):
            rest = sizes[edges[-1] : end]
            edges.append(edges[-1] + _nearest_count(rest[: 1 - left], rest.sum() / left))
        start, end = [*edges, end][valid.held_out + 1 : valid.held_out + 3]
    else:
        start = end - _nearest_count(sizes[:end][::-1], valid * len(times))
        _check_some_remain(len(sizes), len(sizes) - start, "data.time", "moments")
    roles[:start], roles[start:end] = _TRAIN, _VALID
    return _rows_by_split(roles[moments])


def _spread(strata: Indices, seed: int) -> tuple[Indices, Mask]:
    """A random order with each stratum spread evenly along it, and the strata's middle rows."""
    # `lexsort` would be plainer, but takes much more than ten times as long for ten times the rows.
    at_random = np.argsort(_random_keys(len(strata), seed))
    strata = strata - strata.min(initial=0)
    strata = strata.astype(np.min_scalar_type(strata.max(initial=0)))[at_random]
    by_stratum, sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
    rank = np.arange(len(strata)) - (np.cumsum(sizes) - sizes).repeat(sizes)
    size = sizes.repeat(sizes)
    spread = np.argsort((rank + 0.5) / size + 1j * by_stratum, kind="stable")
    return at_random[by_stratum[spread]], (rank == size // 2)[spread]


def _held_out_counts(
    sizes: Indices, rows: int, valid: float | Folds | AllFolds, test: float
) -> tuple[int, int]:
    """How many groups of these sizes go to validation from the start, and to test from the end."""
    fraction = 0.0 if isinstance(valid, Folds | AllFolds) else valid
    return _nearest_count(sizes, fraction * rows), _nearest_count(sizes[::-1], test * rows)


def _take_ends(order: Indices, total: int, valid: int, test: int) -> NDArray[np.int16]:
    roles = np.full(total, _TRAIN, np.int16)
    roles[order[:valid]] = _VALID
    roles[order[len(order) - test :]] = _TEST
    return roles


def _deal_folds(
    roles: NDArray[np.int16], folds: Folds | AllFolds, alike: Indices, what: str
) -> None:
    """Deals what is not in the test set to and fro, so that the folds come out alike."""
    dealt = alike[roles[alike] == _TRAIN]
    count = folds.count or max(2, min(USUAL_FOLDS, len(dealt)))
    if len(dealt) < count:
        raise refuse("data.folds", f"{len(dealt):,} {what} are too few for {count} folds.")
    turn, seat = np.divmod(np.arange(len(dealt)), count)
    numbers = np.where(turn % 2, count - 1 - seat, seat)
    if isinstance(folds, AllFolds):
        roles[dealt] = _FIRST_FOLD + numbers
    else:
        roles[dealt[numbers == folds.held_out]] = _VALID


def _nearest_count(sizes: Indices, rows: float) -> int:
    """How many of the first `sizes` come nearest to this many rows; at least one for any."""
    if not rows or not len(sizes):
        return int(rows > 0)
    return int(np.abs(np.cumsum(sizes) - rows).argmin()) + 1


def _check_some_remain(count: int, held_out: int, key: str, what: str) -> None:
    if held_out >= count:
        raise refuse(key, f"{count:,} different {what} are too few to hold some out and train too.")


def _rows_by_split(roles: NDArray[np.int16]) -> SplitRows:
    train = np.flatnonzero((roles == _TRAIN) | (roles >= _FIRST_FOLD))
    others = _VALID, _TEST, *range(_FIRST_FOLD, roles.max(initial=0) + 1)
    return train, *(np.flatnonzero(roles == role) for role in others)


def _random_keys(count: int, seed: int) -> NDArray[np.uint64]:
    """Draw keys by SplitMix64. NumPy's generators may change, and a split must not."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return mix_bits(state + np.uint64(seed))

"""Regions of tensors: their text in a manifest, and where two of them overlap."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.layout.placement import Region, Runs, shape_of

Index = tuple[slice, ...]

_RUN = re.compile(r"([0-9]{1,18}):([0-9]{1,18})")


@dataclass(frozen=True)
class Slice:
    """A region of a tensor, with the shape of the whole."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    region: Region


def whole(shape: Sequence[int]) -> Region:
    """The region that covers a whole tensor."""
    return tuple((range(size),) for size in shape)


def size_of(region: Region) -> int:
    return math.prod(shape_of(region))


def rows_of(region: Region, rows: range) -> Region:
    """Narrow a region to some rows, counted as its holder stores them. A scalar is one row."""
    if not region:
        return region
    runs = (run[max(rows.start - at, 0) : max(rows.stop - at, 0)] for at, run in _placed(region[0]))
    return (tuple(filter(None, runs)), *region[1:])


def overlaps(one: Region, other: Region) -> Iterator[tuple[Index, Index]]:
    """Yield each box in both regions, as indices into a tensor of `one` and one of `other`."""
    for box in itertools.product(*map(_common, one, other)):
        yield tuple(here for here, _ in box), tuple(there for _, there in box)


def meet(one: Region, other: Region) -> bool:
    """Whether two regions overlap."""
    return all(map(_common, one, other))


def format_region(region: Region) -> str:
    return ",".join("+".join(f"{run.start}:{run.stop}" for run in runs) for runs in region)


def parse_region(text: str, shape: Sequence[int]) -> Region:
    """Parse a region. Raises `ValueError` unless it lies in a tensor of this shape."""
    dimensions = text.split(",") if text else []
    if len(dimensions) != len(shape):
        raise ValueError("a piece does not have its tensor's dimensions")
    return tuple(map(_parse_runs, dimensions, shape))


def _parse_runs(text: str, size: int) -> Runs:
    runs: list[range] = []
    for part in text.split("+"):
        match = _RUN.fullmatch(part)
        run = range(int(match[1]), int(match[2])) if match else None
        if run is None or not (runs[-1].stop if runs else 0) <= run.start <= run.stop <= size:
            raise ValueError("a piece lies outside its tensor")
        runs.append(run)
    return tuple(runs)


def _placed(runs: Runs) -> Iterator[tuple[int, range]]:
    """Pair each run with the position at which it is stored."""
    return zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False)


def _common(one: Runs, other: Runs) -> list[tuple[slice, slice]]:
    found = []
    for (here, a), (there, b) in itertools.product(_placed(one), _placed(other)):
        start, stop = max(a.start, b.start), min(a.stop, b.stop)
        if start < stop:
            left, right = here + start - a.start, there + start - b.start
            found.append((slice(left, left + stop - start), slice(right, right + stop - start)))
    return found

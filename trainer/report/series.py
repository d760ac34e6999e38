"""The columns of `metrics.jsonl`, and thinning them to what a chart can show."""

import contextlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from trainer.report.values import LARGEST, as_number

Point = tuple[float, float]

_BLOCK_BYTES = 2**18
_MOST_COLUMNS = 200


@dataclass
class Series:
    """One column of `metrics.jsonl`."""

    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    undefined: "array[float]" = field(default_factory=lambda: array("d"))
    """The steps whose value is not finite."""

    def extremes(self, buckets: int) -> list[Point]:
        """Thin to both ends, and each bucket's lowest and highest point: no spike is lost."""
        if len(self.steps) <= 2 * buckets:
            return list(zip(self.steps, self.values, strict=True))
        kept = {0, len(self.steps) - 1}
        for start, end in self._stretches(buckets):
            values = self.values[start:end].tolist()
            kept |= {start + values.index(min(values)), start + values.index(max(values))}
        return [(self.steps[at], self.values[at]) for at in sorted(kept)]

    def medians(self, buckets: int) -> list[Point]:
        """Return each bucket's median, as the trend. A mean would smear a spike."""
        points = []
        for start, end in self._stretches(buckets):
            sample = sorted(self.values[start : end : 1 + (end - start) // 500])
            middle = (sample[len(sample) // 2] + sample[(len(sample) - 1) // 2]) / 2
            points.append(((self.steps[start] + self.steps[end - 1]) / 2, middle))
        return points

    def _stretches(self, count: int) -> Iterator[tuple[int, int]]:
        """Cut the indices into buckets of equal width in steps, however often each was logged."""
        first, span = self.steps[0], self.steps[-1] - self.steps[0]
        cuts = {bisect_right(self.steps, first + span * n / count) for n in range(1, count)}
        return pairwise(sorted({0, *cuts, len(self.steps)}))


def read_series(path: Path) -> dict[str, Series]:
    """Read every column that holds numbers, other than `step`."""
    columns: dict[str, Series] = {}
    with contextlib.suppress(OSError), path.open("rb") as file:
        while lines := file.readlines(_BLOCK_BYTES):
            rows = _parse(lines if lines[-1].endswith(b"\n") else lines[:-1])
            for name in sorted(set().union(*rows) - {"step"}):
                if name in columns or len(columns) < _MOST_COLUMNS:
                    _extend(columns.setdefault(name, Series()), name, rows)
    return {name: series for name, series in columns.items() if series.steps or series.undefined}


def _parse(lines: Sequence[bytes]) -> list[dict[str, Any]]:
    """Parse a block of lines at once, which is several times faster, or else line by line."""
    try:
        rows = from_json(b"[%b]" % b",".join(lines), cache_strings="keys")
    except ValueError:
        rows = []
        for line in lines:
            with contextlib.suppress(ValueError):
                rows.append(from_json(line))
    return [
        row
        for row in rows
        if type(row) is dict and type(step := row.get("step")) is int and 0 <= step < 2**53
    ]


def _extend(series: Series, name: str, rows: list[dict[str, Any]]) -> None:
    rows = [row for row in rows if name in row]
    values = list(map(itemgetter(name), rows))
    with contextlib.suppress(TypeError, OverflowError):
        if type(values[0]) is not bool and sum(map(abs, values)) <= LARGEST:
            series.values.fromlist(values)
            series.steps.fromlist(list(map(itemgetter("step"), rows)))
            return
    for row, value in zip(rows, values, strict=True):
        if as_number(value) is not None:
            series.steps.append(row["step"])
            series.values.append(value)
        elif value is None or isinstance(value, float):
            series.undefined.append(row["step"])

"""Cuts the steps of all series at the same moments, into training, validation and test."""

from pathlib import Path

import numpy as np

from trainer.data.examples import column_of_array, reader_of
from trainer.data.parsing.moments import read_moments
from trainer.data.readers.series.panel import Panel
from trainer.data.splits import SPLIT_NAMES, TEST, TRAIN, VALID
from trainer.errors import InputError, refuse
from trainer.schema.data import SeriesSpec
from trainer.wording import counted

_FEWEST_OF_HISTORY = 4


def cut_periods(panel: Panel, spec: SeriesSpec, horizon: int) -> dict[str, range]:
    """The steps of each split that has any. A held-out fraction grows to hold one horizon."""
    first = min(series.start for series in panel.series)
    end = max(series.start + len(series.values) for series in panel.series)
    if spec.train:
        if (wanted := spec.train + int(spec.valid) + int(spec.test)) > end - first:
            reason = f"The splits add up to {wanted:,} steps, and the data has {end - first:,}."
            raise refuse("data.train", reason)
        end = first + wanted
    elif spec.unused_from is not None:
        end = min(end, _step_at(panel, spec.unused_from, "data.unused_from"))
    steps = np.sort(panel.steps[(panel.steps >= first) & (panel.steps < end)])
    periods = {}
    for key, size, moment in (
        (TEST, spec.test, spec.test_from),
        (VALID, spec.valid, spec.valid_from),
    ):
        if moment is not None:
            start = _step_at(panel, moment, named := f"{key}_from")
        elif 0 < size < 1:
            row = np.searchsorted(steps, end) - max(1, round(size * len(steps)))
            start, named = min(int(steps[row]) if row > 0 else first, end - horizon), key
        elif size:
            start, named = end - int(size), key
        else:
            continue
        if end - start < horizon:
            raise refuse(
                named,
                f"That leaves {counted(max(0, end - start), 'step')} for the {SPLIT_NAMES[key]} "
                f"set, and a forecast has data.horizon={horizon}.",
            )
        periods[key], end = range(start, end), start
    longest = max(len(series.before(end)) for series in panel.series)
    if longest < (least := horizon + max(horizon // 2, _FEWEST_OF_HISTORY)):
        held_out = sum(map(len, periods.values()))
        raise refuse(
            "data.horizon",
            f"To learn {counted(horizon, 'step')} ahead takes {least:,} or more to train on. With "
            f"{held_out:,} held out, the longest series has {longest:,}. Shorten the horizon"
            f"{', or hold out less' * (held_out > horizon * len(periods))}.",
        )
    return {TRAIN: range(first, end)} | dict(reversed(periods.items()))


def _step_at(panel: Panel, moment: str | float, key: str) -> int:
    """The first step at or after a moment. One that states no zone is by the file's own clock."""
    column, own = column_of_array(Path(), key, np.array([str(moment)])), panel.moments
    dated = own.style != "number"
    try:
        if dated and str(moment).isdecimal() and len(str(moment)) < 6:
            column = column_of_array(Path(), key, np.array([f"{moment}-01-01"]))
        read = read_moments(column, reader_of(column), np.zeros(1, np.int64), dated, own.order)
    except InputError:
        wanted = "a date such as 2024-12-31" if dated else "a number, as the times are numbers"
        raise refuse(key, f"Give {wanted}.") from None
    later = (own.elapsed if read.has_offsets else own.wall) >= read.elapsed[0]
    if later.all() or not later.any():
        ends = (panel.spell(int(step)) for step in (panel.steps.min(), panel.steps.max()))
        raise refuse(key, f"It must lie within the data, which runs from {' to '.join(ends)}.")
    return int(panel.steps[later].min())

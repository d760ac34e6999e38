"""Picks the held-out forecasts that the report draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainer.data.readers.series.windows import Windows
from trainer.data.sources.base import Source
from trainer.engine.batch import load, spread_rows
from trainer.engine.learner import Learner
from trainer.tasks import Task
from trainer.tasks.scoring import as_json

_MOST_SERIES = 8
_HORIZONS_OF_HISTORY, _LEAST_HISTORY = 2, 36


@torch.no_grad()
def last_forecasts(
    learner: Learner, weights: Mapping[str, torch.Tensor], task: Task, windows: Source
) -> dict[str, Any]:
    """Give the latest forecast of a few series in their own units, with its history and truth.

    Data that is no series has none.
    """
    if not isinstance(windows, Windows):
        return {}
    latest, features = windows.last_rows(), windows.features
    rows = latest[spread_rows(len(latest), _MOST_SERIES)]
    answers = task.answer(learner.forward_with(weights), load(windows, rows, learner.device))
    own = {name: windows.in_own_units(rows, np.asarray(each)) for name, each in answers.items()}
    quantiles = [values for name, values in own.items() if name != "prediction"]
    levels = [*task.data.target.quantiles] if task.data.target else []
    found = []
    for at, row in enumerate(rows.tolist()):
        series, _, values, origins = windows.stretch_of(row)
        origin, horizon = int(origins[-1]), features.horizon
        first = max(0, origin - max(_HORIZONS_OF_HISTORY * horizon, _LEAST_HISTORY))
        true = np.append(values[origin:], np.full(horizon, np.nan))[:horizon]
        lines = {"history": values[first:origin], "true": true, "prediction": own["prediction"][at]}
        if len(levels) > 1:
            ends = np.array([levels[0], levels[-1]])
            lines |= {"low": quantiles[0][at], "high": quantiles[-1][at], "levels": ends}
        times = series.calendar.spell(series.start + np.arange(first, origin + horizon))
        named = {"name": series.title, "time": features.time, "times": times}
        found.append(named | {name: as_json(line) for name, line in lines.items()})
    return {"forecasts": found, "series": len(latest)}

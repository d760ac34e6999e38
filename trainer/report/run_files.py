"""Reading a run's files, any of which may be missing, half-written or damaged."""

import contextlib
import json
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from trainer.report.series import Series, read_series
from trainer.report.values import as_list, as_mapping, as_number
from trainer.rundir.logs import Row, read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.shape import value_at

_ENDINGS = ("finished", "stopped", "failed")
_LONGEST_SILENCE_SECONDS = 60
_BUILT_IN_ERRORS = {"loss", "perplexity", "hamming", "mae", "mse", "rmse"}


@dataclass(frozen=True)
class Goal:
    """The metric that a run or sweep optimizes, and its direction."""

    metric: str
    higher_is_better: bool

    @classmethod
    def stated(cls, fields: Any) -> "Goal | None":
        """Read a stored `metric` and `direction`. None unless the direction is spelled out."""
        metric, direction = (as_mapping(fields).get(key) for key in ("metric", "direction"))
        if not isinstance(metric, str) or direction not in ("minimize", "maximize"):
            return None
        return cls(metric, direction == "maximize")

    @classmethod
    def of_first_release(cls, metric: str) -> "Goal":
        """Tell the direction by the name. That holds for 0.1.0, which had only built-in metrics."""
        return cls(metric, metric.partition("/")[2] not in _BUILT_IN_ERRORS)


def suits_log_axis(name: str) -> bool:
    """Whether a series may get a log axis, which would squeeze the top of a score like accuracy."""
    split, _, metric = name.partition("/")
    return split not in ("valid", "test") or metric in _BUILT_IN_ERRORS


class RunFiles:
    """The contents of a run's files. Each is read once, when it is first needed."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.damaged: set[str] = set()
        """The names of the files that are there, and made no sense."""

    def json(self, path: Path) -> dict[str, Any]:
        return self._read(path, json.loads)

    def _read(self, path: Path, parse: Any) -> dict[str, Any]:
        try:
            if isinstance(content := parse(path.read_bytes()), dict):
                return content
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError, yaml.YAMLError):
            pass
        self.damaged.add(path.name)
        return {}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config as it was saved, so with no value from the environment."""
        return self._read(self.run.config, _parse_config)

    def setting(self, key: str) -> Any:
        return value_at(self.config, tuple(key.split(".")))

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self.json(self.run.summary)

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        return self.json(self.run.preprocessing)

    @cached_property
    def series(self) -> dict[str, Series]:
        return read_series(self.run.metrics)

    @cached_property
    def events(self) -> list[Row]:
        try:
            return [row for row in read_rows(self.run.events) if isinstance(row.get("event"), str)]
        except OSError:
            self.damaged.add(self.run.events.name)
            return []

    @cached_property
    def name(self) -> str:
        return str(self.json(self.run.launch).get("name") or self.run.path.resolve().name)

    @property
    def label(self) -> dict[str, Any]:
        return as_mapping(self.preprocessing.get("label"))

    @property
    def classes(self) -> list[str]:
        return list(map(str, as_list(self.label.get("classes"))))

    @property
    def goal(self) -> Goal | None:
        """The objective, if its direction was stored. Only the run's task knows what `auto` is."""
        return Goal.stated(self.summary.get("objective")) or Goal.stated(self.setting("objective"))

    @property
    def objective_metric(self) -> str:
        return str(self.setting("objective.metric") or "valid/loss")

    @cached_property
    def status(self) -> str:
        """The summary's status, or a guess from the files' age.

        Trying the lock could keep a resume from taking it.
        """
        if (status := self.summary.get("status")) in _ENDINGS:
            return str(status)
        for path in (self.run.timing, self.run.metrics, self.run.events):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime < _LONGEST_SILENCE_SECONDS:
                    return "running"
        return "unfinished"

    @cached_property
    def steps(self) -> float:
        if (steps := as_number(self.summary.get("steps"))) is not None:
            return steps
        return max((series.steps[-1] for series in self.series.values() if series.steps), default=0)

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """The result's metrics, or else the latest that were logged."""
        stated = as_mapping(self.summary.get("metrics")).items()
        found = {n: as_number(v) for n, v in stated if not isinstance(v, list | dict)}
        if found:
            return found
        logged = {name: s.values[-1] for name, s in self.series.items() if s.values}
        held_out = {name: value for name, value in logged.items() if name.startswith("valid/")}
        return {**(held_out or {n: v for n, v in logged.items() if n == "train/loss"})}


def _parse_config(content: bytes) -> Any:
    # A run writes no alias, and a few of them can expand without bound.
    events = yaml.parse(content, yaml.CSafeLoader) if b"*" in content else ()
    if any(isinstance(event, yaml.AliasEvent) for event in events):
        return None
    return yaml.load(content, yaml.CSafeLoader)

"""A search: Optuna draws the settings, and this sweep trains them."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config.values import as_number
from trainer.config.yaml_file import dump_yaml
from trainer.errors import did_you_mean, refuse
from trainer.rundir.files import write_text
from trainer.schema.custom import TARGET
from trainer.schema.sweep import OptunaSpec
from trainer.sweep.comparable import Criterion
from trainer.sweep.grammar import SearchInterval
from trainer.sweep.point import Point
from trainer.sweep.space import Space, SweepAxis

Trial = list[Point]
"""One drawn setting, with a point for each seed and fold."""

VERDICT = "optimization_results.yaml"

_SAMPLERS = {
    "tpe": "TPESampler",
    "random": "RandomSampler",
    "cmaes": "CmaEsSampler",
    "nsgaii": "NSGAIISampler",
}


class Search:
    """Has Optuna draw trials from a space, and feeds it their scores.

    The study is kept in memory only. Its sampler is seeded, so a resume draws the same trials
    again, and finds their scores in their directories.
    """

    def __init__(self, spec: OptunaSpec, space: Space) -> None:
        self._spec, self._space, self._options = spec, space, dict(spec.sampler)
        self.sampler, self.trials = _sampler_name(self._options), spec.n_trials
        repeats = space.repeats(spec.n_trials)
        self.points = self.trials * repeats
        self.side_by_side = min(spec.n_jobs, self.trials) * repeats

    def prepare(self, criterion: Criterion) -> None:
        """Make the study. It is the last thing that can be refused."""
        import optuna

        objective = criterion.needed_by("hydra/sweeper=optuna")
        direction = "maximize" if objective.higher_is_better else "minimize"
        if self._spec.direction not in (None, direction):
            reason = f"The objective is to {direction} {objective.metric}."
            raise refuse("hydra.sweeper.direction", f"{reason} Set objective.metric instead.")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        options = {"seed": 0} | {k: v for k, v in self._options.items() if v is not None}
        try:
            with warnings.catch_warnings(action="ignore"):
                sampler = getattr(optuna.samplers, _SAMPLERS[self.sampler])(**options)
        except (TypeError, ValueError) as error:
            raise refuse("hydra.sweeper.sampler", f"{error}.") from None
        self._study = optuna.create_study(
            sampler=sampler, direction=direction, study_name=self._spec.study_name
        )

    def run(self, directory: Path, evaluate: Callable[[list[Trial]], list[float]]) -> None:
        """Draw and score the trials, `n_jobs` at a time, and write which was best."""
        study, axes = self._study, self._space.searched
        for done in range(0, self.trials, self._spec.n_jobs):
            trials = [study.ask() for _ in range(min(self._spec.n_jobs, self.trials - done))]
            drawn = [{axis.key: _suggest(trial, axis) for axis in axes} for trial in trials]
            scores = evaluate([self._space.grid(texts) for texts in drawn])
            for trial, texts, score in zip(trials, drawn, scores, strict=True):
                trial.set_user_attr("texts", texts)
                study.tell(trial, score)
        best = study.best_trial
        params = {key: _plain(text) for key, text in best.user_attrs["texts"].items()}
        verdict = {"name": "optuna", "best_params": params, "best_value": best.value}
        write_text(directory / VERDICT, dump_yaml(verdict))


def _sampler_name(options: dict[str, Any]) -> str:
    """Take the sampler's name out of its options."""
    name = str(options.pop("type", "tpe"))
    if target := options.pop(TARGET, None):
        name = {f"optuna.samplers.{kind}": own for own, kind in _SAMPLERS.items()}.get(
            target, target
        )
    if name == "grid":
        raise refuse("hydra/sweeper/sampler=grid", "For a grid, leave hydra/sweeper out.")
    if name not in _SAMPLERS:
        reason = f"Expected one of {', '.join(_SAMPLERS)}.{did_you_mean(name, _SAMPLERS)}"
        raise refuse(f"hydra/sweeper/sampler={name}", reason)
    return name


def _suggest(trial: Any, axis: SweepAxis) -> str:
    values = axis.values
    if isinstance(values, SearchInterval):
        suggest = trial.suggest_int if values.whole else trial.suggest_float
        return values.spelled(suggest(axis.key, values.low, values.high, log=values.log))
    if values.stride:  # Neighbours are alike, which a sampler can use.
        ordered = sorted(values.texts, key=float)
        return ordered[int(trial.suggest_int(axis.key, 0, len(ordered) - 1))]
    return str(trial.suggest_categorical(axis.key, values.texts))


def _plain(text: str) -> Any:
    return text if (number := as_number(text)) is None else number

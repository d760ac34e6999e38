"""Points drawn by Hydra's Optuna sweeper.

The sampler is seeded, so the same command draws the same trials from the same results. A search
therefore resumes like a grid: it is played again, and its finished points answer at once.
"""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import OmegaConf, open_dict

from trainer.config.references import escaped
from trainer.errors import refuse
from trainer.schema.run import REPEATS
from trainer.sweep import MAX_POINTS
from trainer.sweep.comparable import Criterion
from trainer.sweep.grammar import Choices, SearchInterval, quoted
from trainer.sweep.point import Point
from trainer.sweep.settings import HydraSettings, explained
from trainer.sweep.space import Space, SweepAxis

Trial = list[Point]
"""One drawn setting, with a point for each seed and fold."""

_PLAIN = re.compile(r"[A-Za-z0-9_.+-]+")
_SIGNIFICANT_DIGITS = 6


class Search:
    """Has Optuna draw trials from a space, and feeds it their scores."""

    def __init__(self, settings: HydraSettings, space: Space) -> None:
        self._settings, self._space = settings, space
        self._config, self._context = settings.composed()
        options = self._config.hydra.sweeper
        self.sampler: str = self._config.hydra.runtime.choices["hydra/sweeper/sampler"]
        self.trials: int = options.n_trials
        axes = [axis for axis in space.axes if axis.key not in REPEATS]
        if not axes:
            reason = "There is nothing to search. Add, say, optimizer.lr='interval(0.001,0.1)'."
            raise refuse("hydra/sweeper=optuna", reason)
        if self.sampler == "grid":
            raise refuse("hydra/sweeper/sampler=grid", "For a grid, leave hydra/sweeper out.")
        repeats = len(space.grid({axis.key: axis.values.texts[0] for axis in axes}))
        for key in ("n_trials", "n_jobs"):
            if not 1 <= options[key] <= MAX_POINTS // repeats:
                reason = f"Expected 1 to {MAX_POINTS // repeats:,}: a sweep has at most "
                raise refuse(
                    f"hydra.sweeper.{key}={options[key]}", f"{reason}{MAX_POINTS:,} points."
                )
        self.points = self.trials * repeats
        self.side_by_side: int = min(options.n_jobs, self.trials) * repeats
        self._dimensions = [_Dimension(axis, index) for index, axis in enumerate(axes)]

    def prepare(self, criterion: Criterion) -> None:
        """Make the sweeper. It is the last thing that can be refused."""
        if (objective := criterion.objective) is None:
            reason = f"A search compares its points' scores, and {criterion.why}."
            raise refuse("hydra/sweeper=optuna", reason)
        config, options = self._config, self._config.hydra.sweeper
        direction = "maximize" if objective.higher_is_better else "minimize"
        if self._settings.states("hydra.sweeper.direction") and options.direction != direction:
            reason = f"The objective is to {direction} {objective.metric}."
            raise refuse("hydra.sweeper.direction", f"{reason} Set objective.metric instead.")
        options.direction = direction
        if options.sampler.seed is None:
            options.sampler.seed = 0
        with open_dict(config.hydra):
            config.hydra.launcher = {"_target_": "hydra_plugins.train_launcher.BatchLauncher"}
        try:
            self._sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=self._context, task_function=self._run_batch, config=config
            )
        except HydraException as error:
            raise refuse("hydra.sweeper", explained(error)) from None
        logging.getLogger("optuna").setLevel(logging.WARNING)

    def run(self, directory: Path, evaluate: Callable[[list[Trial]], list[float]]) -> None:
        self._evaluate = evaluate
        OmegaConf.update(self._config, "hydra.sweep.dir", escaped(str(directory)))
        self._sweeper.sweep([dimension.argument for dimension in self._dimensions])

    def _run_batch(self, batch: Sequence[Sequence[str]]) -> list[float]:
        trials = []
        for overrides in batch:
            drawn = dict(override.split("=", 1) for override in overrides)
            texts = {each.axis.key: each.text(drawn[each.name]) for each in self._dimensions}
            trials.append(self._space.grid(texts))
        return self._evaluate(trials)


class _Dimension:
    """Translates a swept key into Hydra's grammar, and a drawn value back."""

    def __init__(self, axis: SweepAxis, index: int) -> None:
        self.axis = axis
        readable = re.fullmatch(r"[a-z_]\w*(\.[a-z_]\w*)*", axis.key, re.ASCII | re.IGNORECASE)
        self.name = axis.key if readable else f"axis_{index}"
        self._choices: dict[str, str] = {}
        values = axis.values
        if isinstance(values, SearchInterval):
            spelled = f"interval({values.low!r},{values.high!r})"
            spelled = f"int({spelled})" if values.whole else spelled
            spelled = f"tag(log,{spelled})" if values.log else spelled
        elif values.stride:
            # This sweeper, unlike a grid, would include the end of a range.
            low, high = min(values.texts, key=float), max(values.texts, key=float)
            spelled = f"range({low},{high},{values.stride})"
        else:
            spelled = self._choice(values)
        self.argument = f"{self.name}={spelled}"

    def _choice(self, values: Choices) -> str:
        bare = [text if _PLAIN.fullmatch(text) else quoted(text) for text in values.texts]
        for items in (bare, map(quoted, values.texts)):
            spelled = f"choice({','.join(items)})"
            override = OverridesParser.create().parse_override(f"key={spelled}")
            read = list(override.sweep_iterator(Transformer.encode))
            if len(set(read)) == len(read):  # Bare, 007 and 7 would be one.
                break
        self._choices = dict(zip(map(str, read), values.texts, strict=True))
        return spelled

    def text(self, drawn: str) -> str:
        values = self.axis.values
        if isinstance(values, Choices):
            if values.stride:
                return min(values.texts, key=lambda text: abs(float(text) - float(drawn)))
            return self._choices[drawn]
        if values.whole:
            return drawn
        # Short enough for a directory's name, and to be typed again.
        rounded = float(f"{float(drawn):.{_SIGNIFICANT_DIGITS}g}")
        return repr(min(max(rounded, values.low), values.high))

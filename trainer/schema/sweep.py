"""The keys under `hydra.sweeper` and `hydra.launcher`, for each type."""

from typing import Annotated, Any, Literal

from pydantic import Field

from trainer.schema.base import Count, Seed, Spec


class GridSpec(Spec):
    """Trains every combination of the values."""


class HalvingSpec(Spec):
    """Trains all settings for a part of their length, and goes on with the best."""

    n_trials: Count | None = None
    """The settings to draw at random. By default the whole grid, or 27 if there is an interval."""

    factor: Annotated[Count, Field(ge=2)] = 3
    """One setting in this many goes on, for this many times as long."""

    rungs: Count | None = None
    """Rounds of training. By default enough to leave at most `factor` settings for the last."""

    seed: Seed = 0
    """Of the draws."""


class OptunaSpec(Spec):
    """Has Optuna draw each trial from what the earlier ones scored."""

    n_trials: Count = 20
    n_jobs: Count = 2
    """Trials that are drawn and run together."""

    direction: Literal["minimize", "maximize"] | None = None
    """It follows from the objective. If it is given, it must agree."""

    study_name: str | None = None
    sampler: dict[str, Any] = Field(default_factory=dict)
    """Its `type` or Optuna's `_target_`, and the arguments of that class."""


class ForksSpec(Spec):
    """Runs points in forks of the sweep's process."""

    n_jobs: Count | None = None
    """At most this many at once. By default, as many as the cores and GPUs hold."""

"""Callbacks that record a run for other tools."""

import os
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.schema.base import Count, Natural, PathText, Spec, Text
from trainer.schema.interval import Duration, Interval, Span

FEWEST_POINTS = 3
_MOST_POINTS = 100

Fields = dict[str, str | bool | int | float]


class SummarySpec(Spec):
    """Write TensorBoard's event files to `tensorboard/`. It needs the extra `tensorboard`."""

    scalars: bool = True
    """Each row of `metrics.jsonl`, so `log_every` says how often; and the result's metrics."""

    every: Span | None = None
    """Between histograms and gradient norms. By default 50 times a run, or if it has no set
    length, every epoch."""

    histograms: list[Text] | None = None
    """Patterns of the parameters that get histograms, such as `*.weight`. By default, the first
    five that are trained."""

    gradients: bool | None = None
    """Every parameter's gradient norm, and the gradients of those in `histograms`. Each time costs
    one more pass over a batch. By default on, unless the model is sharded."""

    tensors_every: Span | None = None
    """Between `samples` and exports. By default 20 times a run, or if it has no set length, after
    epochs 1, 2, 4, 8 and so on."""

    samples: Annotated[Natural, Field(le=64)] = 4
    """How many examples of a step's batch are shown, as pictures, text or table rows. With
    `checkpoint.key_file`, none are."""

    export: Literal["npy"] | None = None
    """Also write the batch, and the tensors of `histograms` whole, to `tensors/step-N/`."""

    graph: bool = True
    """The model's operations, by layer."""

    pipeline: bool = True
    """How the files become batches."""

    lineage: bool = True
    """The config, the data's hashes, versions, the git commit and `fields`."""

    fields: Fields = Field(default_factory=dict)
    """Your own names and values for the lineage."""

    max_bytes: Annotated[Count, Field(ge=1000)] | None = None
    """What would take the event files past this size, in all, is left out."""

    @model_validator(mode="after")
    def _no_key_is_idle(self) -> Self:
        if self.fields and not self.lineage:
            raise ValueError("fields are a part of the lineage, and lineage=false.")
        if self.every and self.histograms == [] and self.gradients is False:
            raise ValueError("every is for histograms and gradients, and both are off.")
        if self.tensors_every and not (self.samples or self.export):
            raise ValueError("tensors_every is for samples and export, and both are off.")
        return self


class MlflowSpec(Spec):
    """Log params, metrics and the outcome to MLflow. It needs the extra `mlflow`."""

    tracking_uri: PathText | None = None
    """A server's URL, a database's, or a directory. By default, `MLFLOW_TRACKING_URI`."""

    experiment: Text = "train"
    """It is created if need be."""

    run_name: Text | None = None
    """By default, the name of the run's directory."""

    tags: Fields = Field(default_factory=dict)
    """Your own names and values."""

    artifacts: bool = False
    """At the end, upload the result, the config, the preprocessing, the metrics and the summary."""

    timeout: Duration = Interval(60, "seconds")
    """How long a run that has ended waits for MLflow to take the rest."""

    @property
    def address(self) -> str | None:
        return self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or None


class WandbSpec(Spec):
    """Log the config, metrics and outcome to Weights & Biases. It needs the extra `wandb`."""

    project: Text = "train"
    """It is created if need be."""

    entity: Text | None = None
    """A user or a team. By default, the one that is logged in."""

    group: Text | None = None
    """Runs with one group are shown together, such as those of a sweep."""

    run_name: Text | None = None
    """By default, the name of the run's directory."""

    tags: Fields = Field(default_factory=dict)
    """Your own names and values, which join the config."""

    mode: Literal["online", "offline"] | None = None
    """`offline` only writes files, for `wandb sync`. By default, `WANDB_MODE` or online."""

    timeout: Duration = Interval(60, "seconds")
    """How long a run that has ended waits for the service to take the rest."""


Points = Annotated[list[Natural], Field(min_length=2, max_length=_MOST_POINTS)]


class LandscapeSpec(Spec):
    """Work out the loss around the weights, for `landscape.json` and the report."""

    pca: bool = True
    """Surfaces along the two principal directions of the run's path."""

    random: bool = True
    """A surface around the result, along two random directions that are scaled to its weights."""

    intervals: Annotated[list[Points], Field(max_length=8)] = Field(default_factory=list)
    """A `pca` surface for each: `[first, last]`, or three or more listed points. By default, one
    for the whole run."""

    unit: Literal["steps", "epochs"] = "steps"
    """What `intervals` count. 0 is the initial weights."""

    points: Annotated[Count, Field(ge=4, le=_MOST_POINTS)] = 24
    """The most weights that are kept of the whole run on its way, or of a `[first, last]`."""

    size: Annotated[Count, Field(ge=3, le=256)] = 21
    """Points along each side of a surface."""

    radius: float = Field(default=1.0, gt=0, le=1000)
    """How far the `random` surface reaches. At 1, each filter is moved by its own length."""

    samples: Count = 512
    """The training examples that the loss is taken on."""

    keep_weights: bool = True
    """Keep the path's weights afterwards, to draw again or to train further."""

    @property
    def listed(self) -> list[list[int]]:
        """The points of each interval."""
        return [_spread(p[0], p[1], self.points) if len(p) == 2 else p for p in self.intervals]

    @model_validator(mode="after")
    def _has_something_to_draw(self) -> Self:
        if not self.pca and not self.random:
            raise ValueError("With pca=false and random=false, there is nothing to draw.")
        if self.intervals and not self.pca:
            raise ValueError("intervals are for pca surfaces, and pca=false.")
        for given, points in zip(self.intervals, self.listed, strict=True):
            if given != sorted(set(given)) or len(points) < FEWEST_POINTS:
                raise ValueError(
                    f"Each of intervals must ascend and span {FEWEST_POINTS} or more {self.unit}, "
                    f"and {given} does not."
                )
        return self


def _spread(first: int, last: int, count: int) -> list[int]:
    return sorted({first + (last - first) * n // (count - 1) for n in range(count)})


class SampleAnswersSpec(Spec):
    """Show in the report how a language model answers before and after it is fine-tuned.

    It writes held-out text to `sample_answers.json`, and so is off under `checkpoint.key_file`.
    """

    count: Annotated[Count, Field(le=20)] = 3
    """How many prompts of the validation set are answered."""

    tokens: Annotated[Count, Field(le=4096)] = 64
    """The most tokens in an answer."""


class RecorderCallbacks(Spec):
    sample_answers: SampleAnswersSpec | None = Field(default_factory=SampleAnswersSpec)
    summary: SummarySpec | None = None
    mlflow: MlflowSpec | None = None
    wandb: WandbSpec | None = None
    landscape: LandscapeSpec | None = None

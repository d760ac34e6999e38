"""Callbacks that steer a run: its learning rate, its evaluations and its end."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Conflict, Count, Key, Natural, PathText, Role, RunFacts, Spec, Text
from trainer.schema.custom import ImportPath
from trainer.schema.interval import Interval, Span

TRAIN_LOSS = "train/loss"
NO_LENGTH = "With neither epochs nor steps, the run ends by early stopping"


class MonitoringSpec(Spec):
    monitor: Text | None = None
    """A validation metric as named in `metrics.jsonl`, or `train/loss`: its mean since the last
    evaluation. By default, the `objective`."""

    direction: Literal["auto", "minimize", "maximize"] = "auto"
    """`auto`: each metric knows whether higher is better."""

    min_delta: float = 0.0
    """A gain of this size or less, in the metric's units, is none. The sign is ignored."""


class EarlyStoppingSpec(MonitoringSpec):
    """End the run when a metric stops improving."""

    patience: Natural = 15
    """Evaluations in a row, not epochs, that may fail to improve. 0 acts as 1.

    Those within `schedule.warmup` do not count.
    """

    baseline: float | None = None
    """Until the metric is better than this, every evaluation counts as a failure to improve."""

    restore_best: bool = False
    """The result is the weights of the last improvement, however the run finishes."""


class ReduceLrOnPlateauSpec(MonitoringSpec):
    """Lower the learning rate when a metric stops improving."""

    factor: float = Field(default=0.1, gt=0, lt=1)
    """Each reduction multiplies the rate by this."""

    patience: Natural = 10
    """Evaluations in a row that fail to improve, before a reduction. 0 acts as 1.

    Those within `schedule.warmup` do not count.
    """

    min_delta: float = 1e-4
    """A gain of this size or less, in the metric's units, is none. The sign is ignored."""

    cooldown: Natural = 0
    """Evaluations after a reduction before failures count again."""

    min_lr: float = Field(default=0.0, ge=0)
    """No reduction takes `optimizer.lr` below this. A schedule still may."""


class LrMilestonesSpec(Spec):
    """Change the learning rate at listed steps or epochs."""

    at: list[Span] = Field(default_factory=list)
    """The rate changes once each of these is complete: `[30epochs, 60epochs]`."""

    factor: float = Field(default=0.1, gt=0)
    """Each milestone multiplies the rate by this."""

    rates: list[Annotated[float, Field(ge=0)]] = Field(default_factory=list)
    """In place of `factor`: what `optimizer.lr` becomes at each milestone."""

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        key, amounts = "callbacks.lr_milestones", [span.amount for span in self.at]
        if not amounts:
            yield Conflict(f"{key}.at", "List the steps or epochs, such as [30epochs,60epochs].")
        elif len({span.unit for span in self.at}) > 1 or amounts != sorted(set(amounts)):
            yield Conflict(f"{key}.at", "They must be all steps or all epochs, and ascending.")
        elif self.rates and len(self.rates) != len(amounts):
            reason = f"Give one for each of the {len(amounts)} milestones."
            yield Conflict(f"{key}.rates", reason, (f"{key}.at",))
        if self.rates and self.factor != LrMilestonesSpec().factor:
            yield Conflict(f"{key}.factor", "rates is set too. Give one of the two.")


class LrFunctionSpec(Spec):
    """Take the learning rate from a function of yours."""

    function: ImportPath | None = None
    """`f(lr, step)` is given the scheduled rate, and returns the one to use. It must be pure."""

    def import_paths(self) -> dict[Key, str]:
        return {("function",): self.function} if self.function else {}

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if not self.function:
            yield Conflict("callbacks.lr_function.function", "Name one, such as my_module.rate.")


class EvaluateAtSpec(Spec):
    """Evaluate at listed epochs or steps."""

    epochs: list[Count] = Field(default_factory=list)
    """Evaluate at the end of each of these."""

    steps: list[Count] = Field(default_factory=list)
    """Evaluate after each of these."""

    only: bool = True
    """The lists take the place of `eval_every`. With false they add to it."""

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        key = "callbacks.evaluate_at"
        if not self.epochs and not self.steps:
            yield Conflict(f"{key}.epochs", "List some epochs, such as [1,5,10], or steps.")
        if self.only and run.open_ended:
            reason = f"{NO_LENGTH}, which needs evaluations that go on. Set it to false."
            yield Conflict(f"{key}.only", reason, ("epochs", "steps"))


class HooksSpec(Spec):
    """Call functions of yours on events. Each is given a `Moment`, and may ask for a stop."""

    on_train_begin: ImportPath | None = None
    """Before the run's first step."""

    on_train_epoch_begin: ImportPath | None = None
    """Before an epoch's first step."""

    on_train_step_begin: ImportPath | None = None
    """Before each step that `every` chooses."""

    on_train_step_end: ImportPath | None = None
    """After each step that `every` chooses."""

    on_eval_begin: ImportPath | None = None
    """Before an evaluation, in training or under `mode=eval`."""

    on_eval_end: ImportPath | None = None
    """After it, with its metrics."""

    on_train_epoch_end: ImportPath | None = None
    """After an epoch's last step, and its evaluation if it has one."""

    on_train_end: ImportPath | None = None
    """When the run has finished or been stopped, and is saved."""

    every: Span = Interval(1, "steps")
    """How often the two step hooks are called. Each call ends a sink."""

    ranks: Literal["leader", "all"] = "leader"
    """Who calls them. A stop that one rank asks for stops all."""

    @property
    def functions(self) -> dict[str, str]:
        return {name: path for name, path in self if name.startswith("on_") and path}

    def import_paths(self) -> dict[Key, str]:
        return {(event,): path for event, path in self.functions.items()}

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if not self.functions:
            reason = "Name a function for an event: callbacks.hooks.on_eval_end=my_module.notify."
            yield Conflict("callbacks.hooks", reason)


class OnRequestExitSpec(Spec):
    """More ways to ask for a stop, and more to do before it."""

    signal: Literal["SIGQUIT", "SIGXCPU", "SIGALRM", "SIGURG", "SIGUSR1", "SIGTERM"] = "SIGUSR1"
    """A signal that stops the run. SIGTERM, SIGINT, SIGHUP and SIGUSR1 always do."""

    config_file: PathText | None = None
    """A JSON file that stops the run once it holds `{"GracefulExit": 1}`."""

    evaluate: bool = False
    """Score the stopped weights on the validation set, for `summary.json`."""

    export: PathText | None = None
    """Export the stopped weights to this file, as `mode=export` would."""


class DeciderCallbacks(Spec):
    early_stopping: Annotated[EarlyStoppingSpec | None, Role.SHAPING] = None
    reduce_lr_on_plateau: Annotated[ReduceLrOnPlateauSpec | None, Role.SHAPING] = None
    lr_milestones: Annotated[LrMilestonesSpec | None, Role.SHAPING] = None
    lr_function: Annotated[LrFunctionSpec | None, Role.SHAPING] = None
    evaluate_at: EvaluateAtSpec | None = None
    hooks: HooksSpec | None = None
    on_request_exit: OnRequestExitSpec | None = None

    @property
    def monitoring(self) -> dict[str, MonitoringSpec]:
        """Those that decide by a metric."""
        return {name: node for name, node in self if isinstance(node, MonitoringSpec)}

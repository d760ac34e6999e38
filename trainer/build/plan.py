"""Everything that a run needs before it has a device: the second round of checks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import nn

from trainer.build.cost import Cost, measure
from trainer.build.custom_callbacks import Functions, custom_callbacks, named_functions
from trainer.build.dataset import dataset_for
from trainer.build.objectives import check_metrics, objective_for
from trainer.build.trained import model_for, signature_of, task_for
from trainer.callbacks.observer import Observer
from trainer.checkpoint import checks
from trainer.data import Dataset, Preprocessing
from trainer.engine.callback import Callback
from trainer.engine.objective import Objective
from trainer.engine.order import Division
from trainer.engine.timeline import OPEN_ENDED_EPOCHS, Timeline
from trainer.engine.wrapping import Wrapping
from trainer.errors import Problems
from trainer.models import advise
from trainer.optim import Optimizer, build_optimizer
from trainer.signature import Advice
from trainer.spec.callbacks.deciders import EarlyStoppingSpec, MonitoringSpec
from trainer.spec.interval import Interval
from trainer.spec.run import RunSpec
from trainer.tasks import Task

# Separable data improves its loss by ever smaller amounts, for as long as it is allowed to.
_IMPLICIT_EARLY_STOPPING = EarlyStoppingSpec(min_delta=1e-4)


@dataclass(frozen=True)
class Plan:
    """Built once by the supervisor; its workers inherit it."""

    spec: RunSpec
    dataset: Dataset
    task: Task
    model: nn.Module
    cost: Cost
    optimizer: Optimizer
    custom_callbacks: list[Callback | Observer]
    functions: Functions

    def under(self, spec: RunSpec) -> Self:
        """The same data and model, for a spec with its `auto`s settled or its advice taken."""
        if spec.optimizer == self.spec.optimizer:
            return replace(self, spec=spec)
        return replace(self, spec=spec, optimizer=build_optimizer(spec.optimizer, self.model))

    @cached_property
    def objective(self) -> Objective:
        return objective_for(self.spec, self.task)

    def watched(self, callback: MonitoringSpec) -> Objective:
        return objective_for(self.spec, self.task, callback)

    @property
    def stopping_objective(self) -> Objective:
        return self.watched(self.early_stopping) if self.early_stopping else self.objective

    @property
    def restores_best(self) -> bool:
        return self.early_stopping is not None and self.early_stopping.restore_best

    @property
    def best_objective(self) -> Objective:
        """What the `best/` weights go by."""
        return self.stopping_objective if self.restores_best else self.objective

    @property
    def advice(self) -> Advice:
        return advise(self.spec.model, signature_of(self.dataset.preprocessing, self.task))

    @property
    def ranks(self) -> int:
        return self.spec.parallel.workers * self.spec.parallel.nodes

    @property
    def timeline(self) -> Timeline:
        spec, examples = self.spec, len(self.dataset.train)
        length = (
            Interval(spec.steps, "steps")
            if spec.steps
            else Interval(spec.epochs or OPEN_ENDED_EPOCHS, "epochs")
        )
        return Timeline(examples, min(spec.batch_size, examples), length)

    def division(self, ranks: int) -> Division:
        spec = self.spec
        return Division.of(
            self.timeline.batch_size, spec.micro_batch_size, ranks, spec.parallel.reproducible
        )

    @property
    def early_stopping(self) -> EarlyStoppingSpec | None:
        if self.spec.callbacks.early_stopping or not self.spec.open_ended:
            return self.spec.callbacks.early_stopping
        patience = self.advice.patience or _IMPLICIT_EARLY_STOPPING.patience
        return _IMPLICIT_EARLY_STOPPING.model_copy(update={"patience": patience})

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())


def build_plan(spec: RunSpec, fitted: Preprocessing | None) -> Plan:
    """Raises an `InputError` with every problem that can be seen from here."""
    problems = Problems()
    with problems.collect():
        checks.check(spec.checkpoint)
    with problems.collect():
        callbacks = custom_callbacks(spec.callbacks)
    with problems.collect():
        functions = named_functions(spec.callbacks)
    if spec.optimizer.type == "custom" and spec.sink.compile is True:
        problems.add("sink.compile", "A third-party optimizer cannot be compiled. Leave it out.")
    with problems.collect():
        dataset = dataset_for(spec, fitted)
        fitted = dataset.preprocessing
        # With a bad loss or metric name, the rest can still be checked on the default task.
        task = task_for(spec.model_copy(update={"task": type(spec.task)()}), fitted)
        with problems.collect():
            task = task_for(spec, fitted)
            check_metrics(spec, task, dataset)
        _check_batches(spec, dataset, problems)
        model = model_for(spec, fitted, task)
        with problems.collect():
            Wrapping(model, spec.precision, spec.recompute)  # for its check of the patterns
        cost = measure(model, dataset.train, task.output_width)
        optimizer = build_optimizer(spec.optimizer, model)
    problems.raise_if_any()
    return Plan(spec, dataset, task, model, cost, optimizer, callbacks, functions)


def _check_batches(spec: RunSpec, dataset: Dataset, problems: Problems) -> None:
    batch_size, parallel = min(spec.batch_size, len(dataset.train)), spec.parallel
    ranks = parallel.workers * parallel.nodes
    division = Division.of(batch_size, spec.micro_batch_size, ranks, parallel.reproducible)
    if getattr(spec.model, "norm", None) == "batch" and division.micro < 2:
        problems.add(
            "model.norm",
            "Batch normalization needs 2 or more examples in each forward pass. "
            "Use model.norm=layer, or larger batches.",
        )

"""The plan of a run: its data, task, model and optimizer, built and checked on the CPU."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from torch import Tensor, nn

from trainer.builder.custom_callbacks import Functions, custom_callbacks, named_functions
from trainer.builder.dataset import dataset_for
from trainer.builder.embedded_ids import check_embedded_ids
from trainer.builder.objectives import check_metrics, objective_for, validating
from trainer.builder.trained import model_for
from trainer.builder.trial import Cost, matrices_of, try_model
from trainer.callbacks.observer import Observer
from trainer.checkpoint import checks
from trainer.data import Dataset, Preprocessing
from trainer.engine.batch import to_device
from trainer.engine.callback import Callback
from trainer.engine.objective import Objective
from trainer.engine.order import Division
from trainer.engine.pass_context import PassContext
from trainer.engine.timeline import OPEN_ENDED_EPOCHS, Timeline
from trainer.errors import InputError, Problems
from trainer.layout.placement import Layout
from trainer.models import advise
from trainer.optim import Optimizer, build_optimizer
from trainer.optim.matrices import Matrices
from trainer.parallel.state_layout import layout_of, whole_state
from trainer.schema.callbacks.deciders import EarlyStoppingSpec, MonitoringSpec
from trainer.schema.interval import Interval
from trainer.schema.model.sequential import SequentialSpec
from trainer.schema.optimizer import RuleSpec
from trainer.schema.run import RunSpec
from trainer.schema.task.base import SupervisedSpec
from trainer.schema.task.labelled import AutoTaskSpec
from trainer.signature import Advice
from trainer.state import Progress, Snapshot
from trainer.tasks import Task, build_task

if TYPE_CHECKING:
    from trainer.parallel.partition import Partition

# Separable data improves its loss by ever smaller amounts, for as long as it is allowed to.
_IMPLICIT_EARLY_STOPPING = EarlyStoppingSpec(min_delta=1e-4)
_PASSES_PER_STAGE = 2


@dataclass(frozen=True)
class Plan:
    """All that a run needs before it has a device. The supervisor builds it; workers inherit it."""

    spec: RunSpec
    dataset: Dataset
    task: Task
    model: nn.Module
    """Under a layout, its parameters are on the meta device."""
    cost: Cost
    optimizer: Optimizer
    custom_callbacks: list[Callback | Observer]
    functions: Functions
    partition: "Partition | None" = None
    """None unless the model is sharded."""
    start: Snapshot | None = None
    """Of a continued job that has no checkpoint here yet: all of its state but the weights."""

    def under(self, spec: RunSpec) -> Self:
        """The same plan with another spec, which must ask for the same data, task and model."""
        if spec.optimizer == self.spec.optimizer:
            return replace(self, spec=spec)
        optimizer = _optimizer(spec, self.model, self.partition, self.task, self.dataset)
        return replace(self, spec=spec, optimizer=optimizer)

    @cached_property
    def whole_state(self) -> dict[str, Tensor]:
        """The state of a one-worker run, on the meta device, with its ties."""
        return whole_state(self.spec, self.model, self.optimizer)

    @cached_property
    def layout(self) -> Layout | None:
        """Where each tensor of a sharded model is held. None if the model is not sharded."""
        if self.partition is None:
            return None
        return layout_of(self.partition.mesh, self.partition.placements, self.whole_state)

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
    def delivers_best(self) -> bool:
        """Whether the result is the best weights, and not the last."""
        return self.spec.open_ended or self.restores_best

    @property
    def best_objective(self) -> Objective:
        """What the `best/` weights go by."""
        return self.stopping_objective if self.restores_best else self.objective

    @property
    def ranks(self) -> int:
        return self.spec.parallel.workers * self.spec.parallel.nodes

    @cached_property
    def advice(self) -> Advice:
        fitted = self.dataset.preprocessing
        return advise(self.spec.model, fitted.signature, fitted.blueprint)

    @property
    def timeline(self) -> Timeline:
        train = self.dataset.train
        timeline = timeline_for(self.spec, len(train), self.advice.most_epochs)
        start = Progress(**self.start.progress) if self.start else Progress()
        return replace(timeline, order=train.order).from_here(start.step, start.position)

    @property
    def pause_step(self) -> int | None:
        share = self.spec.pause_at
        timeline = self.timeline
        return max(timeline.origin_step + 1, round(share * timeline.last_step)) if share else None

    def division(self, ranks: int) -> Division:
        return _division(self.spec, len(self.dataset.train), ranks)

    @property
    def early_stopping(self) -> EarlyStoppingSpec | None:
        if self.spec.callbacks.early_stopping or not self.spec.open_ended:
            return self.spec.callbacks.early_stopping
        patience = self.advice.patience or _IMPLICIT_EARLY_STOPPING.patience
        # Within a model's own limit, a small gain is cheap, and for a clean label it is not small.
        least = 0.0 if self.advice.most_epochs else _IMPLICIT_EARLY_STOPPING.min_delta
        return EarlyStoppingSpec(patience=patience, min_delta=least)

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())


def timeline_for(spec: RunSpec, examples: int, most_epochs: int | None = None) -> Timeline:
    """The steps and epochs of a run on so many training examples."""
    length = (
        Interval(spec.steps, "steps")
        if spec.steps
        else Interval(spec.epochs or most_epochs or OPEN_ENDED_EPOCHS, "epochs")
    )
    return Timeline(examples, min(spec.batch_size, examples), length)


def read_data(spec: RunSpec, fitted: Preprocessing | None) -> Dataset:
    """Prepare the data. If it is refused, so is all that can be checked without it."""
    try:
        return dataset_for(spec, fitted)
    except InputError as error:
        problems = Problems()
        _parts_without_data(spec, problems)
        raise InputError(*dict.fromkeys([*problems.found, *error.problems])) from None


def build_plan(spec: RunSpec, dataset: Dataset | None = None) -> Plan:
    """Build the task, model, optimizer and user callbacks, and try them on a few examples.

    Without a `dataset`, the data is read first. Raises an `InputError` with every problem.
    """
    if dataset is None:
        dataset = read_data(spec, None)
    problems = Problems()
    callbacks, functions = _parts_without_data(spec, problems)
    with problems.collect():
        task = _task_for(spec, dataset, problems)
        with problems.collect():
            task = validating(spec, task, has_valid=dataset.valid is not None)
        _check_batches(spec, dataset, problems)
        _refuse_parts_of_batches(spec, task)
        check_embedded_ids(spec, dataset)
        if spec.parallel.ranks_per_copy > 1:
            _check_layout_keys(spec, problems)
            partition, cost = _sharded_model(spec, dataset, task)
            model = partition.structure.model
        else:
            partition, model = None, model_for(spec, dataset.preprocessing, task)
            with problems.collect():
                PassContext(model, spec.precision, spec.recompute)  # for its check of the patterns
            cost = try_model(model, task, dataset, spec.model.type == "custom")
        if not any(problem.subject.startswith("task") for problem in problems.found):
            with problems.collect():
                check_metrics(spec, task, dataset)
        _check_averaged_loss(spec, task, problems)
        if partition is None or spec.optimizer.type != "custom":
            optimizer = _optimizer(spec, model, partition, task, dataset)
    problems.raise_if_any()
    return Plan(spec, dataset, task, model, cost, optimizer, callbacks, functions, partition)


def _optimizer(
    spec: RunSpec, model: nn.Module, partition: "Partition | None", task: Task, dataset: Dataset
) -> Optimizer:
    def matrices() -> Matrices:
        runnable = partition.structure.meta_model.stand_in() if partition else model
        return matrices_of(runnable, task, dataset)

    return build_optimizer(spec.optimizer, model, matrices, fused=spec.sink.fast_kernels is True)


def _parts_without_data(
    spec: RunSpec, problems: Problems
) -> tuple[list[Callback | Observer], Functions]:
    """Check what does not depend on the data, and build the user's callbacks and functions."""
    callbacks: list[Callback | Observer] = []
    functions: Functions = {}
    with problems.collect():
        checks.check(spec.checkpoint)
    with problems.collect():
        callbacks = custom_callbacks(spec.callbacks)
    with problems.collect():
        functions = named_functions(spec.callbacks)
    if spec.optimizer.type == "custom" and spec.sink.compile is True:
        problems.add("sink.compile", "A third-party optimizer cannot be compiled. Leave it out.")
    return callbacks, functions


def _task_for(spec: RunSpec, dataset: Dataset, problems: Problems) -> Task:
    """Build the task. If its loss or a metric is bad, the default one lets the checks go on."""
    data = dataset.preprocessing.info
    if not isinstance(spec.task, SupervisedSpec):
        return build_task(spec.task, data)
    with problems.collect():
        return build_task(spec.task, data)
    return build_task(AutoTaskSpec(), data)


def _check_averaged_loss(spec: RunSpec, task: Task, problems: Problems) -> None:
    needs_padding = {
        "sink.compile": spec.sink.compile is True,
        "parallel.pipeline": spec.parallel.pipeline > 1,
    }
    for key in filter(needs_padding.get, needs_padding) if task.averages else ():
        reason = "It needs one loss for each example, and the model returns a mean over its batch."
        problems.add(key, f"{reason} Take no mean in the model, or leave this key out.")


def _refuse_parts_of_batches(spec: RunSpec, task: Task) -> None:
    """Refuse what cannot give a task that compares examples the outputs of its whole batch."""
    if not task.compares_examples:
        return
    problems, reason = Problems(), "The loss compares the examples of a whole batch, so"
    if spec.sink.compile is True:
        problems.add("sink.compile", f"{reason} its step runs eagerly. Leave it out.")
    if spec.parallel.ranks_per_copy > 1:
        way_out = "Use whole workers, with micro_batch_size or model.lora to save memory."
        problems.add("parallel", f"{reason} it cannot have shard, tensor or pipeline. {way_out}")
    if task.data.folds:
        problems.add("data.fold", f"{reason} it cannot train all folds at once. Sweep over them.")
    if spec.batch_size < 2:
        problems.add("batch_size", f"{reason} a batch needs 2 or more.")
    problems.raise_if_any()


def _sharded_model(spec: RunSpec, dataset: Dataset, task: Task) -> tuple["Partition", Cost]:
    from trainer.builder.sharding import meta_model_for, partition_for

    source = dataset.train
    batch = to_device(source.take(np.array([0, len(source) - 1])), source.fields, None, "cpu")
    meta_model = meta_model_for(spec, dataset.preprocessing, task, batch)
    cost = try_model(meta_model.stand_in(), task, dataset, spec.model.type == "custom")
    partition = partition_for(spec, meta_model, min(spec.batch_size, len(source)))
    PassContext(meta_model.model, spec.precision, partition.recomputed(spec.recompute))
    return partition, cost


def _check_layout_keys(spec: RunSpec, problems: Problems) -> None:
    if spec.parallel.reproducible:
        reason = "It gathers whole gradients, so it cannot go with shard, tensor or pipeline."
        problems.add("parallel.reproducible", reason)
    if spec.fault_tolerance.shrink:
        reason = "A layout needs every one of its workers. Give it fault_tolerance.spares instead."
        problems.add("fault_tolerance.shrink", reason)
    if spec.optimizer.type == "custom":
        reason = "A third-party optimizer may need whole tensors, and a layout gives it slices."
        problems.add("optimizer", f"{reason} Use a built-in one, or replicas only.")
    if isinstance(spec.optimizer, RuleSpec) and spec.optimizer.centralize:
        reason = "It needs whole rows of each weight, and a layout's update gets slices."
        problems.add("optimizer.centralize", f"{reason} Leave it out, or use replicas only.")


def _division(spec: RunSpec, examples: int, ranks: int) -> Division:
    parallel, batch_size = spec.parallel, min(spec.batch_size, examples)
    parts, micro = max(1, ranks // (parallel.tensor * parallel.pipeline)), spec.known_micro_batch
    if micro is None and parallel.pipeline > 1:
        # With one pass to a step, all stages but one would be waiting.
        micro = -(-batch_size // (parts * parallel.pipeline * _PASSES_PER_STAGE))
    return Division.of(batch_size, micro, parts, parallel.reproducible)


def _check_batches(spec: RunSpec, dataset: Dataset, problems: Problems) -> None:
    division = _division(spec, len(dataset.train), spec.parallel.ranks)
    if division.micro > 1:
        return
    reason = "Batch normalization needs 2 or more examples in each forward pass."
    if getattr(spec.model, "norm", None) == "batch":
        problems.add("model.norm", f"{reason} Use model.norm=layer, or larger batches.")
    if isinstance(spec.model, SequentialSpec) and (place := spec.model.place_of("batch_norm")):
        problems.add(place, f"{reason} Use layer_norm or group_norm, or larger batches.")

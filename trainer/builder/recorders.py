"""Building the callbacks that record a run for other tools. Their libraries load only if wanted."""

import re
from functools import partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from trainer import extras
from trainer.builder.contexts import SupervisorContext, WorkerContext
from trainer.builder.plan import Plan
from trainer.callbacks import failures
from trainer.callbacks.landscape.trajectory import TrajectorySteps
from trainer.callbacks.lineage import Lineage
from trainer.callbacks.observer import Observer
from trainer.callbacks.summary import collector
from trainer.callbacks.tracker import Tracker
from trainer.engine.batch import load
from trainer.engine.callback import Callback
from trainer.errors import Problems
from trainer.rundir.files import why_unwritable
from trainer.schema.callbacks.recorders import FEWEST_POINTS, LandscapeSpec, MlflowSpec, SummarySpec
from trainer.wording import counted, excerpt

_SCHEMES = ("http", "https", "file", "databricks", "databricks-uc", "uc")
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def check(plan: Plan, problems: Problems) -> None:
    """Refuse settings of these callbacks that do not fit the built run or the installed extras."""
    wanted = plan.spec.callbacks
    if wanted.summary:
        with problems.collect():
            extras.require("callbacks.summary", "tensorboard", "tensorboard")
        _check_summary(plan, wanted.summary, problems)
    if wanted.mlflow:
        with problems.collect():
            extras.require("callbacks.mlflow", "mlflow", "mlflow")
        _check_mlflow(wanted.mlflow, problems)
    if wanted.wandb:
        with problems.collect():
            extras.require("callbacks.wandb", "wandb", "wandb")
    if wanted.landscape:
        _check_landscape(plan, wanted.landscape, problems)


def _check_summary(plan: Plan, spec: SummarySpec, problems: Problems) -> None:
    for pattern in spec.histograms or ():
        if not collector.chosen_parameters(plan.model, [pattern]):
            names = excerpt(", ".join(dict(plan.model.named_parameters())), 300)
            reason = f"{pattern!r} matches no parameter. The model has: {names}"
            problems.add("callbacks.summary.histograms", reason)
    if spec.export and plan.spec.checkpoint.key_file:
        reason = "It would write in the clear the weights that checkpoint.key_file encrypts."
        problems.add("callbacks.summary.export", reason)


def _check_mlflow(spec: MlflowSpec, problems: Problems) -> None:
    key, uri = "callbacks.mlflow.tracking_uri", spec.address
    if uri is None:
        problems.add(key, "Give a server's URL or a directory, here or in MLFLOW_TRACKING_URI.")
    elif "://" not in uri:
        if reason := why_unwritable(Path(uri)):
            problems.add(key, reason)
    elif (scheme := re.split("[+:]", uri.lower())[0]) in _DATABASES:
        if not (find_spec("sqlalchemy") and find_spec("alembic")):
            problems.add(key, "A database needs two more packages: pip install sqlalchemy alembic")
    elif scheme not in {*_SCHEMES, *entry_points(group="mlflow.tracking_store").names}:
        problems.add(key, f"MLflow has no store for {scheme}://. A server's is http or https.")


def _check_landscape(plan: Plan, spec: LandscapeSpec, problems: Problems) -> None:
    if plan.partition:
        problems.add(
            "callbacks.landscape",
            "It needs the whole model on every worker, so it cannot go with parallel.shard, "
            "parallel.tensor or parallel.pipeline.",
        )
    last = plan.timeline.last_step
    if any(steps[-1] > last for steps in _stops(plan, spec).intervals):
        end = f"in epoch {plan.timeline.epoch(last):,}, " if spec.unit == "epochs" else ""
        reason = f"The run ends {end}at step {last:,}, before an interval does."
        problems.add("callbacks.landscape.intervals", reason)
    elif spec.pca and last + 1 < FEWEST_POINTS:
        reason = f"A run of {counted(last, 'step')} has no path to draw. Set pca=false."
        problems.add("callbacks.landscape.pca", reason)


def _stops(plan: Plan, spec: LandscapeSpec) -> TrajectorySteps:
    return TrajectorySteps(spec, plan.timeline, may_end_early=plan.early_stopping is not None)


def in_worker(context: WorkerContext) -> list[Callback]:
    """Build the parts that collect tensors."""
    wanted = context.plan.spec.callbacks
    callbacks: list[Callback] = []
    if wanted.summary:
        callbacks.append(_collector(context, wanted.summary))
    if wanted.landscape:
        callbacks.append(_landscape(context, wanted.landscape))
    return callbacks


def _collector(context: WorkerContext, spec: SummarySpec) -> Callback:
    plan, is_sharded = context.plan, context.plan.partition is not None
    measurements, dumps = collector.calendars(spec, context.timeline, plan.spec.open_ended)
    if plan.spec.checkpoint.key_file:
        spec = spec.model_copy(update={"samples": 0})
    wants_gradients = not is_sharded if spec.gradients is None else spec.gradients
    return collector.Collector(
        spec=spec,
        measurements=measurements,
        dumps=dumps,
        names=collector.chosen_parameters(plan.model, spec.histograms),
        weight=partial(_whole_weight, context),
        gradients=context.sink.gradients if wants_gradients else None,
        collective=is_sharded,
        source=plan.dataset.train,
        seed=plan.spec.seed,
        group=context.group,
        heartbeat=context.heartbeat,
        post=context.post,
        exports=context.run.exported_tensors,
    )


def _whole_weight(context: WorkerContext, name: str) -> Tensor:
    learner = context.learner
    if context.plan.partition is None:
        return learner.current[name]
    from trainer.parallel.learner import ShardedLearner

    assert isinstance(learner, ShardedLearner)
    return learner.gathered(name, learner.current.get(name))


def _landscape(context: WorkerContext, spec: LandscapeSpec) -> Callback:
    from trainer.callbacks.landscape.callback import Landscape
    from trainer.callbacks.landscape.trajectory import TrajectoryStore

    plan = context.plan
    return Landscape(
        spec=spec,
        kept_steps=_stops(plan, spec),
        trajectory=TrajectoryStore(context.run.landscape_weights, plan.spec.checkpoint.key_file),
        learner=context.learner,
        result=context.result,
        task=plan.task,
        source=plan.dataset.train,
        seed=plan.spec.seed,
        run=context.run,
        group=context.group,
        heartbeat=context.heartbeat,
        stop_requested=context.stop_requested,
        warn=failures.from_worker(context.post, "landscape"),
    )


def in_supervisor(context: SupervisorContext) -> list[Observer]:
    """Build the parts that write and send."""
    wanted = context.plan.spec.callbacks
    if not (wanted.summary or wanted.mlflow or wanted.wandb or wanted.landscape):
        return []
    told = failures.FailureLog(context.emit)
    observers: list[Observer] = [told]
    if wanted.summary:
        observers.append(_summary_writer(context, wanted.summary, partial(told.tell, "summary")))
    for name, spec in (("mlflow", wanted.mlflow), ("wandb", wanted.wandb)):
        if spec:
            warn = partial(told.tell, name)
            observers.append(Tracker(name, spec, context.run, _lineage(context), warn))
    return observers


def _lineage(context: SupervisorContext) -> Lineage:
    return Lineage.of(context.run, context.plan.dataset, context.plan.parameters)


def _summary_writer(context: SupervisorContext, spec: SummarySpec, warn: failures.Warn) -> Observer:
    from trainer.callbacks.summary.writer import SummaryWriter, describe_origins

    plan = context.plan
    lineage = _lineage(context) if spec.lineage else None
    origins = describe_origins(lineage, _pipeline(plan) if spec.pipeline else [])
    graph = _graph(plan, warn) if spec.graph else None
    return SummaryWriter(spec, context.run, plan.dataset, origins, graph, warn)


def _pipeline(plan: Plan) -> list[str]:
    timeline, division = plan.timeline, plan.division(plan.ranks)
    data = [*plan.dataset.describe(), *(f"note: {notice}" for notice in plan.dataset.notices)]
    return [
        # All but the first line, which counts the rows, may quote the data.
        *(data[:1] if plan.spec.checkpoint.key_file else data),
        f"order: shuffled anew in each epoch, by seed {plan.spec.seed}",
        f"batches: {counted(timeline.batch_size, 'example')}, {timeline.steps_per_epoch:,} to an "
        f"epoch; each worker takes {division.passes} × {division.micro:,}",
    ]


def _graph(plan: Plan, warn: failures.Warn) -> bytes | None:
    from trainer.callbacks.summary.graph import graph_of

    model = plan.partition.structure.meta_model.stand_in() if plan.partition else plan.model
    try:
        graph = graph_of(model, plan.task.feed(load(plan.dataset.train, slice(2), "cpu")))
    except Exception as error:  # a third party's model may not bear being watched
        warn(f"The graph is left out ({failures.reason_of(error)}).")
        return None
    return bytes(graph.SerializeToString())

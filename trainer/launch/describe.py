"""The lines that describe a prepared run to the user."""

import sys
from collections.abc import Mapping

from trainer.builder import generation
from trainer.builder.autos import sink_size, spares
from trainer.builder.deciders import notices, planned_schedule
from trainer.builder.plan import Plan
from trainer.callbacks.learning_rate import ReduceLrOnPlateau
from trainer.engine.learner import trainable_sizes
from trainer.engine.timeline import Timeline
from trainer.launch.preparation import Preparation
from trainer.layout.mesh import AXES
from trainer.optim.muon import Muon
from trainer.schema.task.base import SupervisedSpec
from trainer.tasks.wiring import unused_inputs
from trainer.wording import counted, listing


def opening_lines(preparation: Preparation) -> list[str]:
    """What `fit` prints before it trains."""
    plan, dataset, timeline = preparation.plan, preparation.plan.dataset, _timeline(preparation)
    on_data, task = dataset.notices, f"{dataset.label_kind} ({dataset.task_reason.rstrip('.')})"
    if not isinstance(plan.spec.task, SupervisedSpec):
        task = getattr(plan.spec.task, "target", plan.spec.task.type)
    warm_start = preparation.warm_start.lines() if preparation.warm_start else []
    # These may quote the data, and an output that is not a terminal is a log.
    if plan.spec.checkpoint.key_file and plan.spec.mode == "fit" and not sys.stdout.isatty():
        withheld = len(on_data) + len(warm_start[1:])
        note = f"with a key, the log leaves out {counted(withheld, 'note')}. See mode=check."
        on_data, task, warm_start = [note] * bool(withheld), dataset.label_kind, warm_start[:1]
    return [
        *(f"note: {notice}" for notice in (*on_data, *notices(plan))),
        *(f"note: {notice}" for notice in generation.notices(plan)),
        *_unused_field_notes(plan),
        *_unreached_parameter_notes(plan),
        *_warm_up_notes(plan, timeline),
        _entry("task", task),
        _entry("data", dataset.describe()[0].removeprefix("rows: ")),
        _entry("model", _model(plan)),
        *_muon_entries(plan),
        _entry("length", _length(plan, timeline)),
        _entry("workers", _workers(plan)),
        *([_entry("layout", _layout(plan))] if plan.partition else []),
        *warm_start,
        *_further_training(preparation),
    ]


def plan_lines(preparation: Preparation, layout: Mapping[str, str]) -> list[str]:
    """What `check` prints. The `layout`'s entries take the place of the plain list of tensors."""
    plan, spec = preparation.plan, preparation.plan.spec
    division, optimizer = plan.division(plan.ranks), spec.optimizer
    saves = f"every {spec.checkpoint.every} and " if spec.checkpoint.every else ""
    evaluates = f"every {spec.eval_every} and at the end; objective {plan.objective.metric}"
    resumes = preparation.progress and f"from step {preparation.progress['step']:,}"
    entries = {
        "columns": "\n".join(plan.dataset.describe()[1:]),
        "tensors": _tensors(plan),
        **layout,
        "optimizer": f"{optimizer.type}, lr {optimizer.lr:g}, {spec.schedule.type} schedule",
        "precision": _precision(plan),
        "batch": f"{plan.timeline.batch_size:,} examples; each worker takes {division.passes} × "
        f"{division.micro:,}",
        "sink": f"up to {counted(sink_size(plan), 'step')} a round trip",
        "evaluates": evaluates if plan.dataset.valid else "never: there is no validation set",
        "logs": f"every {spec.log_every}",
        "saves": f"{saves}at the end; keeps the last {spec.checkpoint.keep}",
        "resumes": resumes,
    }
    return [*opening_lines(preparation), *(_entry(n, text) for n, text in entries.items() if text)]


def _timeline(preparation: Preparation) -> Timeline:
    """The timeline from the resume point, as earlier steps may have had another batch size."""
    timeline, progress = preparation.plan.timeline, preparation.progress
    return timeline.from_here(progress["step"], progress["position"]) if progress else timeline


def _unused_field_notes(plan: Plan) -> list[str]:
    unused = unused_inputs(plan.task)
    return [f"note: the model's forward does not take: {listing(unused)}."] if unused else []


def _unreached_parameter_notes(plan: Plan) -> list[str]:
    if not (names := list(plan.task.unreached_parameters)):
        return []
    return [
        f"note: in a trial, no gradient reached: {listing(names)}. Weight decay still shrinks "
        "them. To keep them as they are, name them in model.freeze."
    ]


def _warm_up_notes(plan: Plan, timeline: Timeline) -> list[str]:
    warmup = plan.spec.schedule.warmup.steps(timeline.steps_per_epoch) or 0
    if warmup <= timeline.last_step:
        return []
    return [f"note: the run ends within its warm-up of {warmup:,} steps (schedule.warmup)."]


def _entry(name: str, text: str) -> str:
    return f"{name:<10} " + text.replace("\n", "\n" + " " * 11)


def _model(plan: Plan) -> str:
    frozen = plan.parameters - sum(trainable_sizes(plan.model).values())
    text = f"{plan.spec.model.type}, {counted(plan.parameters, 'parameter')}"
    return f"{text}, {frozen:,} of them frozen" if frozen else text


def _muon_entries(plan: Plan) -> list[str]:
    if not isinstance(muon := plan.optimizer, Muon):
        return []
    own, others = (
        f"{counted(sum(s.numel() for s in shapes.values()), 'parameter')} in "
        f"{counted(len(shapes), 'tensor')}"
        for shapes in (muon.matrix_shapes, muon.other_shapes)
    )
    return [_entry("muon", f"{own}; AdamW has the other {others}")]


def _tensors(plan: Plan) -> str:
    by_muon = plan.optimizer.matrices if isinstance(plan.optimizer, Muon) else {}
    return "\n".join(
        f"{name} {list(parameter.shape)}{', muon' if name in by_muon else ''}"
        for name, parameter in plan.model.named_parameters()
    )


def _length(plan: Plan, timeline: Timeline) -> str:
    text = f"{counted(timeline.last_step, 'step')}, {timeline.steps_per_epoch:,} to an epoch"
    if stopping := plan.early_stopping:
        text = (
            f"until {plan.stopping_objective.metric} has not improved in "
            f"{counted(stopping.patience, 'evaluation')}; at most {text}"
        )
    return f"{text}; the best weights are the result" if plan.delivers_best else text


def _workers(plan: Plan) -> str:
    spec = plan.spec
    hosts = f" on each of {spec.parallel.nodes} hosts" if spec.parallel.nodes > 1 else ""
    reserve = f" and {counted(spares(plan), 'spare')}" if spares(plan) else ""
    return (
        f"{spec.parallel.workers}{reserve}{hosts}, {spec.device}, "
        f"{counted(int(spec.threads), 'thread')} each, "
        f"{'compiled' if spec.sink.compile else 'eager'}"
        f"{'' if spec.precision.type == 'fp32' else f', {spec.precision.type}'}"
    )


def _layout(plan: Plan) -> str:
    parallel = plan.spec.parallel
    degrees = {axis: parallel.mesh().degree(axis) for axis in AXES}
    text = " × ".join(f"{axis} {degree:,}" for axis, degree in degrees.items() if degree > 1)
    return text if parallel.shard_weights else f"{text}; weights stay whole during a step"


def _precision(plan: Plan) -> str:
    precision = plan.spec.precision
    if precision.type != "fp16":
        return precision.type
    scale = precision.loss_scale
    return f"fp16, with a {scale if scale == 'dynamic' else 'fixed'} loss scale"


def _further_training(preparation: Preparation) -> list[str]:
    """Say what a new length does to the learning rate."""
    progress, spec = preparation.progress, preparation.plan.spec
    if not progress or not any(c.key in ("epochs", "steps") for c in preparation.request.changes):
        return []
    step = progress["step"]
    timeline = _timeline(preparation)
    if step >= timeline.last_step:
        return []
    schedule = planned_schedule(preparation.plan, timeline)
    reduced = progress["callbacks"].get(ReduceLrOnPlateau.name, {}).get("factor", 1.0)
    peak = spec.optimizer.lr * (reduced if spec.callbacks.reduce_lr_on_plateau else 1.0)
    first, last = (peak * schedule(at) for at in (step + 1, timeline.last_step))
    if first == last:
        return [f"Training on from step {step:,}. The learning rate stays at {first:.3g}."]
    return [
        f"Training on from step {step:,}. The {spec.schedule.type} schedule now spans "
        f"{timeline.last_step:,} steps: the learning rate goes on at {first:.3g} "
        f"and ends at {last:.3g}."
    ]

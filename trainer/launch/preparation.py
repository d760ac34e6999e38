"""From a request to a plan with nothing left to settle: what `fit`, `check` and `drill` share."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from trainer.builder import deciders, monitors, recorders
from trainer.builder.autos import settle_autos
from trainer.builder.plan import Plan, build_plan
from trainer.builder.preprocessing_file import load_preprocessing
from trainer.builder.warm_start import alignment_for
from trainer.checkpoint import checks
from trainer.checkpoint.inputs import KeyFile
from trainer.checkpoint.store import CheckpointStore
from trainer.config.inputs import idle_parallel_keys
from trainer.config.layers import SAVED
from trainer.config.output import check_export_on_exit
from trainer.config.request import Request
from trainer.errors import Problems, refuse
from trainer.interchange.warm_start import Report, warm_start
from trainer.models import load_pretrained
from trainer.rundir.paths import RunDir
from trainer.runtime.device import stay_forkable
from trainer.schema.run import RunSpec
from trainer.schema.shape import Tree
from trainer.supervisor import cluster


@dataclass(frozen=True)
class Preparation:
    request: Request
    plan: Plan
    progress: dict[str, Any] | None
    """Of the checkpoint that the run will resume from."""
    warm_start: Report | None


def prepare_run(request: Request) -> Preparation:
    """Read the data and build the model, writing nothing."""
    stay_forkable()
    request = request.settle(cluster.placement(request.spec.parallel))
    spec = request.spec
    run = RunDir(spec.run_dir) if spec.run_dir and request.saved else None
    fitted = load_preprocessing(run, KeyFile(spec.checkpoint.key_file)) if run else None
    plan = build_plan(spec, fitted)
    store = CheckpointStore(run, spec.checkpoint, lambda event, /, **_: None) if run else None
    progress = store.newest_progress() if store else None

    # The advised batch size sets the run's steps, which the advised schedule goes by.
    advice: Tree = {}
    while plan.advice.config != advice:
        advice = plan.advice.config
        request = request.advised(advice)
        request = request.settle(cluster.placement(request.spec.parallel))
        plan = plan.under(request.spec)

    problems, report = Problems(), None
    problems.found += idle_parallel_keys(spec.parallel, request.composition.stack.origins)
    with problems.collect():
        request = request.settle(settle_autos(plan) | _eager_if_split(request, plan))
        for callbacks in (deciders, monitors, recorders):
            callbacks.check(plan.under(request.spec), problems)
    with problems.collect():
        check_export_on_exit(request)
    if progress:
        _check_length(spec, plan, progress, problems)
    else:
        with problems.collect():
            report = _load_first_weights(plan)
    if plan.layout:
        with problems.collect():
            checks.check_layout(plan.layout)
    problems.raise_if_any()
    if plan.partition and spec.mode != "check":
        # Once here, and not in each worker that is forked.
        from trainer.builder.sharded_assembly import warm_up

        warm_up(plan.partition)
    return Preparation(request, plan.under(request.spec), progress, report)


def _eager_if_split(request: Request, plan: Plan) -> dict[str, Any]:
    if plan.partition is None:
        return {}
    composition, key = request.composition, "sink.compile"
    saved = composition.stack.origins.get(("sink", "compile")) == SAVED
    if request.spec.sink.compile is True and not (saved and key in composition.launch.settled):
        raise refuse(key, "A model that is split among workers runs eagerly. Leave it out.")
    return {key: False}


def _load_first_weights(plan: Plan) -> Report | None:
    spec, model, source = plan.spec, plan.model, plan.spec.model.init_from
    alignment = alignment_for(spec, plan.dataset.preprocessing)
    initial = plan.partition.structure.meta_model.initial if plan.partition else None
    with contextlib.ExitStack() as stack:
        if initial and spec.mode != "check":
            model = initial.model
            stack.enter_context(initial.loading())
        load_pretrained(model, spec.model)
        if source is None:
            return None
        first_names = {id(tensor): name for name, tensor in model.named_parameters()}

        def value_of(tensor: torch.Tensor) -> torch.Tensor:
            return initial.value(first_names[id(tensor)]) if initial and tensor.is_meta else tensor

        return warm_start(model, source, spec.checkpoint.key_file, alignment, value_of)


def _check_length(spec: RunSpec, plan: Plan, progress: dict[str, Any], problems: Problems) -> None:
    step, position = progress["step"], progress["position"]
    timeline = plan.timeline.from_here(step, position)
    if not spec.open_ended and timeline.last_step < step:
        problems.add(
            "steps" if spec.steps else "epochs",
            f"The run is already at step {step:,}, in epoch {timeline.epoch(step):,}. "
            "Give a larger value, or a new run_dir.",
        )

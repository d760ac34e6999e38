"""From a request to a plan with nothing left to settle: what `fit`, `check` and `drill` share."""

from dataclasses import dataclass
from typing import Any

from trainer.builder.autos import model_defaults, settle_autos
from trainer.builder.callbacks import check_callbacks
from trainer.builder.continued_job import continue_job
from trainer.builder.first_weights import load_first_weights
from trainer.builder.plan import Plan, build_plan, read_data
from trainer.builder.preprocessing_file import load_preprocessing
from trainer.checkpoint import checks
from trainer.checkpoint.inputs import KeyFile
from trainer.checkpoint.store import CheckpointStore
from trainer.config.inputs import idle_parallel_keys
from trainer.config.layers import SAVED
from trainer.config.output import check_export_on_exit
from trainer.config.request import Request
from trainer.errors import Problems, refuse
from trainer.interchange.warm_start import Report
from trainer.launch.default_folds import check_warm_start, refuse_unused_split, with_default_folds
from trainer.rundir.paths import RunDir
from trainer.runtime.gpus import stay_forkable
from trainer.supervisor import cluster


@dataclass(frozen=True)
class Preparation:
    """A run that has passed every check, and is ready to start."""

    request: Request
    plan: Plan
    progress: dict[str, Any] | None
    """Of the checkpoint that the run will resume from."""
    warm_start: Report | None


def prepare_run(request: Request) -> Preparation:
    """Resolve a composed config and build its run, writing nothing.

    Each step needs only those before it: the job's placement, the data, the model's defaults, the
    built model, and the `auto`s, which go by what that model costs.
    """
    stay_forkable()
    request = request.settle(cluster.placement(request.spec.parallel))
    spec = request.spec
    run = RunDir(spec.run_dir) if spec.run_dir and request.saved else None
    fitted = load_preprocessing(run, KeyFile(spec.checkpoint.key_file)) if run else None
    if spec.sink.fast_kernels == "auto":  # a run that began with the key has its value
        request = request.settle({"sink.fast_kernels": not request.saved})
    refuse_unused_split(request)
    dataset = read_data(spec, fitted)
    if fitted is None:
        request, dataset = with_default_folds(request, dataset)
        check_warm_start(request, dataset)
    user_sets = request.sets  # from here on, the model's defaults count as set
    request = request.with_model_defaults(model_defaults(spec, dataset, user_sets))
    plan = build_plan(request.spec, dataset)

    problems, report = Problems(), None
    problems.found += idle_parallel_keys(spec.parallel, request.composition.stack.origins)
    with problems.collect():
        request = request.settle(settle_autos(plan) | _eager_if_sharded(request, plan))
        plan = plan.under(request.spec)
        check_callbacks(plan, problems)
    with problems.collect():
        check_export_on_exit(request)
    store = CheckpointStore(run, spec.checkpoint, lambda event, /, **_: None) if run else None
    if progress := store.newest_progress() if store else None:
        _check_length(plan, progress, problems)
    else:
        with problems.collect():
            report = load_first_weights(plan)
            if report and report.job:
                plan = continue_job(plan, report.job, user_sets, report.notes)
    if plan.layout:
        with problems.collect():
            checks.check_layout(plan.layout)
    problems.raise_if_any()
    if plan.partition and spec.mode != "check":
        # Once here, and not in each worker that is forked.
        from trainer.builder.sharded_assembly import warm_up

        warm_up(plan.partition)
    return Preparation(request, plan, progress, report)


def _eager_if_sharded(request: Request, plan: Plan) -> dict[str, Any]:
    if plan.partition is None:
        return {}
    composition, key = request.composition, "sink.compile"
    saved = composition.stack.origins.get(("sink", "compile")) == SAVED
    if request.spec.sink.compile is True and not (saved and key in composition.launch.settled):
        raise refuse(key, "A sharded model runs eagerly. Leave it out.")
    return {key: False}


def _check_length(plan: Plan, progress: dict[str, Any], problems: Problems) -> None:
    spec, step, position = plan.spec, progress["step"], progress["position"]
    timeline = plan.timeline.from_here(step, position)
    if not spec.open_ended and timeline.last_step < step:
        problems.add(
            "steps" if spec.steps else "epochs",
            f"The run is already at step {step:,}, in epoch {timeline.epoch(step):,}. "
            "Give a larger value, or a new run_dir.",
        )

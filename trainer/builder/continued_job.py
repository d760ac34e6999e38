"""`model.init_from.continue_job`: turns a MindSpore job's state into a run's first state."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from trainer.builder.continued_settings import IsSet, check_settings, unstored_settings
from trainer.builder.plan import Plan
from trainer.engine.embeddings import trained_by_rows
from trainer.engine.learner import first_names
from trainer.errors import Problems, refuse
from trainer.interchange.mindspore.training_state import JobState
from trainer.schema.precision import Fp16Spec
from trainer.state import OPTIMIZER, Progress, Snapshot
from trainer.wording import counted, listing

_KEY = "model.init_from.continue_job"
_SCALING = "guard/loss_scale."


def continue_job(plan: Plan, job: JobState, is_set: IsSet, notes: list[str]) -> Plan:
    """Return the plan that goes on where the job stopped, and add to `notes` how it does.

    It is refused unless its optimizer is the job's.
    """
    if plan.task.data.folds:
        raise refuse(_KEY, "A job is one model, and data.fold=all trains several. Leave that out.")
    if not job.step:
        raise refuse(_KEY, "The checkpoint has no global_step or step_num above 0 to go on from.")
    position = plan.timeline.position(job.batches)
    progress = asdict(Progress(step=job.step, position=position, start_step=job.step))
    plan = replace(plan, start=Snapshot(job.step, {}, progress))
    problems, tensors = Problems(), {}
    _check_length(plan, job, problems)
    if getattr(plan.spec.data, "normalize", False) and not is_set("data", "normalize"):
        problems.add(
            "data.normalize",
            "The inputs would be standardized, which MindSpore does not do by itself. Give them as "
            "the job had them, with data.normalize=false, or set it to true if the job did this.",
        )
    check_settings(plan, job, is_set, problems)
    with problems.collect():
        tensors = _slots(plan, job)
    with problems.collect():
        tensors |= _loss_scale(plan, job)
    problems.raise_if_any()
    notes += _notes(plan, job)
    return replace(plan, start=Snapshot(job.step, tensors, progress))


def _check_length(plan: Plan, job: JobState, problems: Problems) -> None:
    if plan.timeline.last_step <= job.step:
        problems.add(
            "steps" if plan.spec.steps else "epochs",
            f"The job is already at step {job.step:,}, in epoch {plan.timeline.epoch(job.step):,}, "
            "and the run's length counts from its beginning. Give a larger value.",
        )


def _slots(plan: Plan, job: JobState) -> dict[str, Tensor]:
    """The optimizer's tensors, under their names in the state."""
    shapes, first = plan.optimizer.shapes, first_names(plan.model)
    slots = {first[name]: own for name, own in job.slots.items() if first.get(name) in shapes}
    if tables := list(trained_by_rows(plan.model, plan.optimizer)):
        reason = (
            f"Only a batch's rows of {listing(tables)} are updated here, and the job moved all."
        )
        raise refuse(_KEY, f"{reason} Use an embedding with sparse=False.")
    if lacking := [name for name in shapes if name not in slots]:
        reason = f"The job has no optimizer's state for {listing(lacking)}."
        raise refuse("model.freeze", f"{reason} If it did not train them, name them here.")
    if odd := [n for n, own in slots.items() if any(t.shape != shapes[n] for t in own.values())]:
        raise refuse(
            _KEY,
            f"The optimizer's state for {listing(odd)} has another shape than the weight. If it is "
            "one rank's slice, name the job's folder of rank_N/, with model.init_from.strategy.",
        )
    return {f"{OPTIMIZER}{slot}/{n}": t for n, own in slots.items() for slot, t in own.items()}


def _stored_scale(job: JobState) -> tuple[str, float] | None:
    # `scale_sense` is the live one, and `loss_scale` what a callback has noted.
    names = (name for name in ("scale_sense", "loss_scale") if name in job.counters)
    return next(((name, job.counters[name]) for name in names), None)


def _loss_scale(plan: Plan, job: JobState) -> dict[str, Tensor]:
    """The loss scaler's tensors, if the job had a scale and the run has a dynamic one."""
    precision, counters, stored = plan.spec.precision, job.counters, _stored_scale(job)
    if stored is None or not isinstance(precision, Fp16Spec):
        return {}
    entry, scale = stored
    was_dynamic, is_dynamic = "current_iterator_step" in counters, precision.loss_scale == "dynamic"
    if was_dynamic and not is_dynamic:
        reason = f"The job's loss scale is dynamic, and now {scale:g}."
        raise refuse("precision.loss_scale", f"{reason} Set precision.loss_scale=dynamic.")
    may_be_dynamic = was_dynamic or entry == "loss_scale"
    if not (may_be_dynamic if is_dynamic else precision.loss_scale == scale):
        reason = f"The job's loss scale is fixed. Set precision.loss_scale={scale:.10g}."
        raise refuse("precision.loss_scale", reason)
    if not is_dynamic:
        return {}
    # The first counts from 1, and the second also moves when the scale grows.
    now, last = (counters.get(f"{when}_iterator_step", 0) for when in ("current", "last_overflow"))
    return {
        f"{_SCALING}scale": torch.tensor(max(scale, 1.0)),
        f"{_SCALING}clean_in_a_row": torch.tensor(max(int(now - last) - 1, 0)),
    }


def _notes(plan: Plan, job: JobState) -> list[str]:
    timeline, precision = plan.timeline, plan.spec.precision
    notes = [
        f"Continuing MindSpore's {job.optimizer} after step {job.step:,}, in epoch "
        f"{timeline.epoch(job.step + 1):,}.",
        f"note: the checkpoint cannot confirm {' '.join(unstored_settings(plan, job))}.",
    ]
    if (batches := int(job.counters.get("batch_num", 0))) not in (0, timeline.steps_per_epoch):
        notes.append(
            f"note: the job had {counted(batches, 'step')} to an epoch, and this run has "
            f"{timeline.steps_per_epoch:,}. batch_size is over all workers, and data.valid holds "
            "examples out."
        )
    if (stored := _stored_scale(job)) and not isinstance(precision, Fp16Spec):
        notes.append(f"note: {precision.type} needs no loss scale, so {stored[0]} is left behind.")
    return notes

"""Checks for a command on a run that has no step left to take."""

import contextlib
from typing import Any

from trainer.builder.plan import Plan
from trainer.checkpoint.result import read_weights, result_path
from trainer.config.changes import Change
from trainer.config.request import Request
from trainer.errors import Problems, RunError
from trainer.launch.preparation import Preparation
from trainer.rundir.files import read_json
from trainer.rundir.paths import RunDir
from trainer.schema.base import Role
from trainer.schema.parallel import DEGREES
from trainer.schema.schedule import AnnealingSpec
from trainer.schema.wording import spelled

_LENGTHS = ("epochs", "steps")
_CHOOSE_THE_BEST = ("objective.", "eval_every", "callbacks.evaluate_at")
_CHOOSES_THE_RESULT = "callbacks.early_stopping.restore_best"
_LAYOUT = {f"parallel.{key}" for key in (*DEGREES, "columns", "rows", "layers", "shard_weights")}
"""The last checkpoint is loaded, scored and saved again under these, so they need no step."""


def is_complete(request: Request, run: RunDir) -> bool:
    """Whether the run has finished under these very settings, and its result can be read."""
    if request.is_unchanged and read_json(run.summary).get("status") == "finished":
        with contextlib.suppress(RunError):
            return bool(result_path(run) and read_weights(run, request.spec.checkpoint, None))
    return False


def refuse_unused_changes(preparation: Preparation) -> None:
    """Refuse changed settings under which no step would be taken.

    The old result would pass for theirs.
    """
    plan, progress, changes = preparation.plan, preparation.progress, preparation.request.changes
    if progress is None or _goes_on(plan, progress, changes):
        return
    problems = Problems()
    for change in changes:
        if _needs_a_step(change, plan, stopped_early=bool(progress.get("stop_reason"))):
            problems.add(
                change.key,
                f"The run has finished with {change.key}={spelled(change.old)}, so no step would "
                "use this. Give a new run_dir, or train on with a larger epochs or steps.",
            )
    problems.raise_if_any()


def _goes_on(plan: Plan, progress: dict[str, Any], changes: list[Change]) -> bool:
    step: int = progress["step"]
    last_step = plan.timeline.from_here(step, progress["position"]).last_step
    if step >= last_step or not progress.get("stop_reason"):
        return step < last_step
    # An early stop stands, unless the run is made longer or the rules for stopping change.
    keys = [change.key for change in changes]
    longer = last_step > progress.get("conditions", {}).get("last step", last_step)
    return (longer and any(key in _LENGTHS for key in keys)) or any(
        key.startswith(("callbacks.early_stopping", *_CHOOSE_THE_BEST)) for key in keys
    )


def _needs_a_step(change: Change, plan: Plan, stopped_early: bool) -> bool:
    if change.key in _LENGTHS:
        return stopped_early and isinstance(plan.spec.schedule, AnnealingSpec)
    if change.key.startswith(_CHOOSE_THE_BEST):
        return plan.spec.open_ended or plan.restores_best
    return change.role is Role.SHAPING and change.key not in (_CHOOSES_THE_RESULT, *_LAYOUT)

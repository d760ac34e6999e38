"""What a run delivers when it ends: its last metrics, and its weights."""

from functools import partial
from typing import Any

from trainer.builder.assembly import Assembly
from trainer.checkpoint.result import write_result
from trainer.checkpoint.sharded import with_whole_weights
from trainer.checkpoint.writer import Emit
from trainer.distributed.group import Group
from trainer.rundir.paths import RunDir
from trainer.tasks.diagnostics import set_aside


def closing_metrics(
    assembly: Assembly, group: Group, finished: bool, trained: bool
) -> dict[str, Any]:
    """A collective. Those of a finished run carry their diagnostics, for `deliver`."""
    if finished:
        return assembly.score(assembly.result()[0], group, diagnosed=True)
    on_exit = assembly.plan.spec.callbacks.on_request_exit
    if trained and on_exit and on_exit.evaluate:
        return assembly.validate(group)
    return assembly.learner.state.progress.metrics


def deliver(
    assembly: Assembly, group: Group, run: RunDir, metrics: dict[str, Any], emit: Emit
) -> tuple[dict[str, Any], int]:
    """Store the result and its diagnostics. Returns its plain metrics, and its step.

    The leader calls it, or if the model is split, all ranks.
    """
    plan, (weights, step) = assembly.plan, assembly.result()
    write = partial(write_result, run, plan.spec.checkpoint, step=step, emit=emit)
    with assembly.heartbeat.slowly("saving"):
        if plan.layout:
            with_whole_weights(weights, plan.layout, group, write)
        else:
            write(weights)
    confidential = plan.spec.checkpoint.key_file is not None
    return set_aside(metrics, run, step, confidential) if group.leads else metrics, step

"""Scores and stores what a run delivers when it ends."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainer.builder.assembly import Assembly
from trainer.builder.threshold import with_decision
from trainer.checkpoint.encrypted_text import encrypt_text
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.result import write_result
from trainer.checkpoint.sharded import with_whole_weights
from trainer.checkpoint.writer import Emit
from trainer.distributed.group import Group
from trainer.rundir.paths import RunDir
from trainer.worker import diagnostics


def closing_metrics(
    assembly: Assembly, group: Group, finished: bool, trained: bool
) -> dict[str, Any]:
    """Compute the last metrics, as a collective. A finished run's carry its diagnostics."""
    if finished:
        weights, _ = assembly.result()
        metrics = assembly.score(weights, group, diagnosed=True)
        diagnostics.complete(assembly, group, weights, metrics)
        return metrics
    on_exit = assembly.plan.spec.callbacks.on_request_exit
    pause_step = assembly.plan.pause_step
    paused = pause_step and assembly.learner.state.progress.step >= pause_step
    if trained and paused:
        return _metrics_at_pause(assembly, group)
    if trained and on_exit and on_exit.evaluate:
        return assembly.validate(group)
    return assembly.learner.state.progress.metrics


def _metrics_at_pause(assembly: Assembly, group: Group) -> dict[str, Any]:
    """Score the run as if it ended here: one whose result is its best weights may be past them."""
    plan, progress, now = assembly.plan, assembly.learner.state.progress, assembly.validate(group)
    has_best = plan.delivers_best and progress.best_step is not None
    if has_best and not plan.best_objective.improves(now, on=progress.best_metrics):
        return progress.best_metrics
    return now


def deliver(
    assembly: Assembly, group: Group, run: RunDir, metrics: dict[str, Any], emit: Emit
) -> tuple[dict[str, Any], int]:
    """Store the result and its diagnostics. Returns its plain metrics, and its step.

    The leader calls it, or under sharding all ranks.
    """
    plan, (weights, step) = assembly.plan, assembly.result()
    spec = plan.spec.checkpoint

    def write(whole: Mapping[str, Tensor] | WholeWeights) -> None:
        # Encrypted by itself too, as a conversion of the file keeps its metadata.
        fitted = with_decision(plan.dataset.preprocessing, plan.task, metrics).model_dump_json()
        write_result(run, spec, whole, step, emit, encrypt_text(fitted, spec.key_file))

    with assembly.heartbeat.slow_work("saving"):
        if plan.layout:
            with_whole_weights(weights, plan.layout, group, write)
        else:
            write(weights)
    if group.is_leader:
        metrics = diagnostics.store(metrics, run, step, confidential=spec.key_file is not None)
    return metrics, step

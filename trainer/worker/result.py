"""Scores and stores what a run delivers when it ends."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainer.builder.assembly import Assembly
from trainer.checkpoint.encrypted_text import encrypt_text
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.result import write_result
from trainer.checkpoint.sharded import with_whole_weights
from trainer.checkpoint.writer import Emit
from trainer.distributed.group import Group
from trainer.rundir.files import strict_json, write_text
from trainer.rundir.paths import RunDir
from trainer.tasks.scoring import DIAGNOSTICS


def closing_metrics(
    assembly: Assembly, group: Group, finished: bool, trained: bool
) -> dict[str, Any]:
    """Compute the last metrics, as a collective. A finished run's carry its diagnostics."""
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

    The leader calls it, or under sharding all ranks.
    """
    plan, (weights, step) = assembly.plan, assembly.result()
    spec = plan.spec.checkpoint

    def write(whole: Mapping[str, Tensor] | WholeWeights) -> None:
        # Encrypted by itself too, as a conversion of the file keeps its metadata.
        fitted = encrypt_text(plan.dataset.preprocessing.model_dump_json(), spec.key_file)
        write_result(run, spec, whole, step, emit, fitted)

    with assembly.heartbeat.slow_work("saving"):
        if plan.layout:
            with_whole_weights(weights, plan.layout, group, write)
        else:
            write(weights)
    confidential = spec.key_file is not None
    return _store_diagnostics(
        metrics, run, step, confidential
    ) if group.is_leader else metrics, step


def _store_diagnostics(
    metrics: Mapping[str, Any], run: RunDir, step: int, confidential: bool
) -> dict[str, Any]:
    """Write the diagnoses among `metrics` to their file, if it can be, and return the rest."""
    names = [name for name in metrics if name.endswith(f"/{DIAGNOSTICS}")]
    for name in names if confidential else ():
        metrics[name].get("residuals", {}).pop("points", None)  # they hold true labels
    if splits := {name.partition("/")[0]: metrics[name] for name in names if metrics[name]}:
        with contextlib.suppress(OSError):
            content = {"format": 1, "step": step, "splits": splits}
            write_text(run.diagnostics, strict_json(content) + "\n")
    return {name: value for name, value in metrics.items() if name not in names}

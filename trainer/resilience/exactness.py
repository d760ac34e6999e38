"""Tracks whether a run's weights are still a function of its config alone."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.engine.compile import ARITHMETIC
from trainer.schema.base import Role
from trainer.schema.redaction import comparable
from trainer.schema.run import RunSpec
from trainer.schema.schedule import AnnealingSpec
from trainer.schema.shape import dotted, leaves, shape_at
from trainer.state import Progress

_DECIDING = ("callbacks.", "objective.", "eval_every")
_DECIDED_BY = ("objective.", "eval_every", "callbacks.evaluate_at", "task.threshold")
_PLATEAU = "reduce_lr_on_plateau"
_RATE_CALLBACKS = (_PLATEAU, "lr_milestones", "lr_function")
_LENGTH = "the run's length"
_KERNELS = "the version of the compiled kernels"
_ASKED = "last step"


def shaping_keys(spec: RunSpec) -> dict[str, Any]:
    """Collect the config's keys that affect the bits. They are the same for every group."""
    tree = spec.model_dump(mode="json")
    decides = spec.open_ended or spec.callbacks.monitoring
    # Each as one key, so that turning it on or off is a change too.
    rates = {f"the {name} callback": tree["callbacks"].pop(name) for name in _RATE_CALLBACKS}
    loss = {"task.loss": tree["task"].pop("loss", None)}
    keys = {
        dotted(key): value
        for key, value in leaves(tree)
        if (shape_at(key, tree).role or Role.SHAPING) is Role.SHAPING
        or (decides and dotted(key).startswith(_DECIDED_BY))
    }
    return keys | rates | loss | {"device": spec.device}


def machine_keys(machines: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Merge the ranks' descriptions of their machines, which affect the bits too."""
    return {name: " and ".join(sorted({m[name] for m in machines})) for name in machines[0]}


def mishaps(
    failed_to_compile: bool,
    machines: Sequence[Mapping[str, str]],
    nondeterministic: str | None = None,
) -> dict[str, str]:
    """Find what keeps even a run's first step from following from its config, by condition."""
    found = {
        name: "differs between the hosts"
        for name in machines[0]
        if len({machine[name] for machine in machines}) > 1
    }
    if failed_to_compile:
        found["sink.compile"] = "is true, but the step could not be compiled here and ran eagerly"
    if nondeterministic:
        found[f"the operator {nondeterministic}"] = "has no deterministic kernel on this device"
    return found


def conditions(
    spec: RunSpec, keys: dict[str, Any], ranks: int, compiled: bool, last_step: int
) -> dict[str, Any]:
    """Collect all that affects the bits of the next steps."""
    found = keys | {"sink.compile": compiled, _ASKED: last_step}
    if not spec.parallel.reproducible:
        found["the number of workers"] = ranks
    if compiled and spec.device == "cpu":
        found[_KERNELS] = ARITHMETIC
    if isinstance(spec.schedule, AnnealingSpec):
        found[_LENGTH] = last_step
    return found


def adopt(
    progress: Progress,
    now: dict[str, Any],
    last_step: int,
    mishaps: Mapping[str, str] | None = None,
) -> list[str]:
    """Put the state under new conditions. Returns why that makes it inexact, if it does."""
    before, now = comparable(progress.conditions), comparable(now)
    # A key that only one side has came with a type or a release, and is no change of its own.
    changed = [name for name in before if name not in now or before[name] != now[name]]
    reasons = []
    if any(name.startswith(_DECIDING) for name in changed):
        progress.stop_reason = None  # it was decided under other rules
    elif progress.stop_reason and last_step > before.get(_ASKED, last_step):
        progress.stop_reason = None
        # Patience starts afresh, but a reduced learning rate stays reduced.
        progress.callbacks = {n: state for n, state in progress.callbacks.items() if n == _PLATEAU}
        reasons.append(f"it was trained on after it had stopped early at step {progress.step:,}")
    if progress.stop_reason or progress.step >= last_step:
        return []  # no step will be taken under them
    reasons += [
        f"{name} went from {json.dumps(before[name])} to {json.dumps(now[name])} "
        f"after step {progress.step:,}"
        for name in sorted(changed)
        if progress.has_trained and name in now and name != _ASKED
    ]
    for name, what in (mishaps or {}).items():
        if not any(reason.startswith(name) for reason in (*progress.inexact, *reasons)):
            reasons.append(f"{name} {what}")
    progress.conditions = now
    progress.inexact += reasons
    return reasons

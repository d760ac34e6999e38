"""What the drill stages: how short the run is, and where each fault strikes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from trainer.builder.plan import Plan
from trainer.errors import refuse
from trainer.modes.drill.trial import Trial
from trainer.schema.fault_tolerance import FaultKind, InjectionSpec
from trainer.schema.run import RunSpec
from trainer.schema.shape import value_at

_STEPS = 30
_SAVES = 3
_HANG_SECONDS = 1
_HANG_STEPS = 10
"""A hang is called after this many of the clean run's slowest steps, or `_HANG_SECONDS`."""


@dataclass(frozen=True)
class Scene:
    injection: InjectionSpec
    plan: Plan
    obstacle: str | None
    """Why this layout cannot be drilled on the fault."""


def changed(plan: Plan, values: Mapping[str, Any]) -> Plan:
    """The plan with dotted keys set, which must be ones that its data and model do not rest on."""
    tree = plan.spec.model_dump(mode="json")
    for name, value in values.items():
        *above, last = name.split(".")
        value_at(tree, tuple(above))[last] = value
    return plan.under(RunSpec.model_validate(tree))


def shortened(plan: Plan) -> Plan:
    if plan.partition and plan.spec.parallel.nodes > 1 and plan.spec.device != "cpu":
        raise refuse(
            "parallel.nodes",
            "The drill runs all ranks on this host, which has no GPUs for those of the others. "
            "Drill a layout that fits one host, or set device=cpu.",
        )
    steps = min(_STEPS, plan.timeline.last_step)
    values: dict[str, Any] = {
        "epochs": None,
        "steps": steps,
        "time_limit": None,
        "parallel.nodes": 1,
        "fault_tolerance.inject": [],
    }
    if plan.partition:
        values["parallel.workers"] = plan.ranks
    if every := plan.spec.checkpoint.every:
        own = every.steps(plan.timeline.steps_per_epoch) or steps
        values["checkpoint.every"] = min(own, max(steps // _SAVES, 1))
    return changed(plan, values)


def left_out(asked: RunSpec, placed: RunSpec) -> list[str]:
    """What the full run has and the drill does not."""
    parts = {
        "checkpoint.mirror": asked.checkpoint.mirror,
        "fault_tolerance.inject": asked.fault_tolerance.inject,
        "the other hosts": placed.parallel.nodes > 1,
    }
    return [name for name, present in parts.items() if present]


def scenes(plan: Plan, clean: Trial) -> list[Scene]:
    # By the clean run's length, since it may have stopped early.
    step = (clean.steps + 1) // 2
    found = []
    for kind in get_args(FaultKind):
        # Rank 0 has the most to lose, as it writes the checkpoints.
        rank = 0 if kind in ("kill", "disk_full") else plan.ranks - 1
        injection = InjectionSpec(kind=kind, step=step, rank=rank)
        values: dict[str, Any] = {"fault_tolerance.inject": [injection.model_dump()]}
        if kind == "hang":
            seconds = max(_HANG_SECONDS, math.ceil(_HANG_STEPS * clean.slowest_step_seconds))
            own = plan.spec.fault_tolerance.hang_timeout.amount
            values["fault_tolerance.hang_timeout"] = f"{min(seconds, own):f}s"
        found.append(Scene(injection, changed(plan, values), _obstacle(kind, plan)))
    return found


def _obstacle(kind: FaultKind, plan: Plan) -> str | None:
    spec, replicated = plan.spec.fault_tolerance, plan.ranks > 1
    if kind == "corrupt" and not replicated:
        return "One worker cannot detect it, having no replica to compare with."
    if kind == "corrupt" and not spec.repair:
        return "The run cannot detect it, because fault_tolerance.repair is off."
    if kind == "nonfinite" and not spec.rollback:
        effect = "costs its batch" if spec.skip_bad_batches else "ends the run"
        return f"It {effect}, because fault_tolerance.rollback is off."
    repaired = kind == "memory" and spec.repair and replicated
    loses_worker = kind in ("kill", "hang", "exception", "memory") and not repaired
    shrinks = replicated and (spec.shrink or plan.spec.parallel.reproducible)
    if loses_worker and not spec.replace_workers and not shrinks:
        return "It ends the run, because fault_tolerance.replace_workers is off."
    return None

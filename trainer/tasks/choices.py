"""Checks the configured loss and metrics against what a task offers."""

import re
from dataclasses import dataclass

from trainer.errors import Problems, did_you_mean
from trainer.spec.task import TaskSpec

_TOP_K = re.compile(r"top_\d+")


@dataclass(frozen=True)
class Menu:
    task_type: str
    losses: list[str]
    """The first is the default."""
    metrics: list[str]
    default_metrics: list[str]


def choose(spec: TaskSpec, menu: Menu, other: Menu) -> tuple[str, list[str]]:
    """The loss and the metrics. `other` tells an unsuitable name from an unknown one."""
    problems = Problems()
    loss = menu.losses[0] if spec.loss == "auto" else spec.loss
    if loss not in menu.losses:
        problems.add(
            "task.loss",
            f"{loss} does not suit {menu.task_type}. Use {' or '.join(menu.losses)}, "
            f"or set task.type={other.task_type}.",
        )
    wanted = menu.default_metrics if spec.metrics == "auto" else spec.metrics
    metrics = [name for name in dict.fromkeys(wanted) if name != "loss"]
    for name in metrics:
        if name not in menu.metrics:
            problems.add("task.metrics", _why_not(name, menu, other))
    problems.raise_if_any()
    return loss, metrics


def _why_not(name: str, menu: Menu, other: Menu) -> str:
    top = [metric for metric in menu.metrics if _TOP_K.fullmatch(metric)]
    listed = [metric for metric in menu.metrics if metric not in top]
    if top:
        listed.append(f"{top[0]} to {top[-1]}")
    if top and _TOP_K.fullmatch(name):
        reason = f'There is no "{name}" with {len(top)} classes.'
    elif name in other.metrics:
        reason = f'"{name}" is a metric of {other.task_type}, and this task is {menu.task_type}.'
    else:
        reason = f'There is no metric "{name}".{did_you_mean(name, menu.metrics)}'
    return f"{reason}\nThe metrics of {menu.task_type}: {', '.join(listed)}"

"""Which fields of a batch a model's `forward` takes."""

import inspect
from collections.abc import Mapping

from torch import nn

from trainer.errors import did_you_mean, refuse
from trainer.tasks.base import Task
from trainer.tasks.from_model import FromModel
from trainer.wording import listing

_LABELS = ["target", "targets", "label", "labels", "y"]


def connect(task: Task, model: nn.Module) -> None:
    """Tell `task` which fields `forward` takes, or refuse a mismatch."""
    if type(task).feed is not Task.feed:
        return
    data, parameters = task.data, inspect.signature(model.forward).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    # Only a model that computes its own loss may see the answer.
    label = [data.target.field] if data.target and isinstance(task, FromModel) else []
    names, lone = list(named), next(iter(data.inputs)) if len(data.inputs) == 1 else None
    if lone and lone not in names[1:] and not set(label) & {*names[:1], *names[2:]}:
        second = named[names[1]] if len(names) > 1 else None
        wants_label = second and (second.default is second.empty or second.name in _LABELS + label)
        task.fed = (lone, *(label if wants_label else ()))
        unfilled = dict(list(named.items())[len(task.fed) :])
    else:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        task.fed = {name: name for name in [*data.inputs, *label] if name in named or takes_any}
        unfilled = {name: p for name, p in named.items() if name not in task.fed}
    _refuse_unfilled(task, unfilled, unused_inputs(task))


def unused_inputs(task: Task) -> list[str]:
    """The fields that `forward` does not take."""
    return [] if task.fed is None else [name for name in task.data.inputs if name not in task.fed]


def _refuse_unfilled(
    task: Task, unfilled: Mapping[str, inspect.Parameter], unused: list[str]
) -> None:
    """An optional argument counts too if a field of nearly its name goes unused."""
    data = task.data
    for name, parameter in unfilled.items():
        hint = did_you_mean(name, unused)
        if hint or parameter.default is parameter.empty:
            if data.target and name == data.target.field:
                hint = " That is the label, which a model gets only under task=from_model."
            raise refuse(
                "model",
                f"Its forward takes {name}, and the data has no such input.{hint}\n"
                f"The data's inputs: {listing(list(data.inputs))}",
            )
    if not task.fed:
        raise refuse("model", f"Its forward names none of the inputs: {listing(unused)}.")

"""Matches the fields of a batch to the arguments of a model's `forward`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter, signature

from torch import nn

from trainer.errors import did_you_mean, refuse
from trainer.signature import INPUTS, POSITIONS, DataInfo
from trainer.tasks.base import Task, Wiring
from trainer.tasks.token_task import TokenTask
from trainer.wording import headline, listing

_LABEL_NAMES = ("target", "targets", "label", "labels", "y")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def connect(task: Task, model: nn.Module) -> None:
    """Tell `task` which fields `forward` takes, or refuse a mismatch."""
    if isinstance(task, TokenTask):
        task.model_scores_targets = getattr(model, "scores_targets", False) is True
    elif type(task).feed is not Task.feed:
        return
    data, parameters = task.data, signature(model.forward).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in _VARIADIC}
    label = data.target.field if data.target and task.model_sees_label else None
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    packed = data.inputs.keys() == {INPUTS, POSITIONS} and data.target and data.target.vocabulary
    inputs = [INPUTS] if packed else list(data.inputs)
    first, lone = next(iter(named), None), inputs[0] if len(inputs) == 1 else ""
    if lone and lone not in list(named)[1:] and not (label and first == label):
        fields = {first or lone: lone}
        positional = int(not first or named[first].kind is not Parameter.KEYWORD_ONLY)
    else:
        fields, positional = {n: n for n in data.inputs if n in named or takes_any}, 0
    if packed and POSITIONS not in named:
        raise refuse(
            "data.pack",
            f"The model's forward takes no {POSITIONS}, so the conversations of a row would see "
            "each other. Set data.pack=false.",
        )
    if packed:
        fields[POSITIONS] = POSITIONS

    unfilled = {name: parameter for name, parameter in named.items() if name not in fields}
    needs_label = False
    if label and (argument := _label_argument(label, unfilled, guess=bool(lone))):
        fields[argument], parameter = label, unfilled.pop(argument)
        needs_label = parameter.default is Parameter.empty
        if positional and list(named)[1] == argument and parameter.kind != Parameter.KEYWORD_ONLY:
            positional = 2
    elif label and takes_any and not positional:
        fields[label] = label
    task.wiring = Wiring(fields, positional, needs_label)
    _refuse_unfilled(data, unfilled, unused_inputs(task))
    if not set(fields.values()) & set(data.inputs):
        raise refuse("model", f"Its forward names none of the inputs: {listing([*data.inputs])}.")


def unused_inputs(task: Task) -> list[str]:
    """List the fields that `forward` could take and does not."""
    data, wiring = task.data, task.wiring
    offered = [
        *data.inputs,
        *([data.target.field] if data.target and task.model_sees_label else []),
    ]
    return [name for name in offered if wiring and name not in wiring.fields.values()]


def takes_label(task: Task) -> bool:
    """Say whether `forward` gets the label, when there is one."""
    target, wiring = task.data.target, task.wiring
    return bool(target and wiring and target.field in wiring.fields.values())


@contextmanager
def without_label(task: Task, purpose: str) -> Iterator[None]:
    """Around code that runs on a batch with no label: refuse a model or task that needs one."""
    target = task.data.target
    if task.wiring and task.wiring.needs_label:
        raise refuse(
            "model",
            f"Its forward needs the label, so it cannot {purpose}. Give that argument the default "
            "None, and return the prediction when it is None. The run's weights will still fit.",
        )
    try:
        yield
    except (TypeError, AttributeError, LookupError, NameError, ValueError, RuntimeError) as error:
        if takes_label(task):
            reason = f"Its forward fails without the label, so it cannot {purpose}."
            raise refuse("model", f"{reason} {headline(error)}") from None
        if target and isinstance(error, KeyError) and error.args == (target.field,):
            reason = (
                f"It reads the label {target.field} outside its losses, so it cannot {purpose}."
            )
            raise refuse("task", reason) from None
        raise


def _label_argument(label: str, unfilled: Mapping[str, Parameter], guess: bool) -> str | None:
    """The argument of the label's own name, or of a usual one. With `guess`, any required one."""
    required = [name for name, p in unfilled.items() if guess and p.default is Parameter.empty]
    return next((name for name in (label, *_LABEL_NAMES, *required) if name in unfilled), None)


def _refuse_unfilled(data: DataInfo, unfilled: Mapping[str, Parameter], unused: list[str]) -> None:
    """Refuse required arguments with no field, and optional ones that nearly spell one."""
    for name, parameter in unfilled.items():
        hint = did_you_mean(name, unused)
        if hint or parameter.default is Parameter.empty:
            if data.target and not hint and name in (data.target.field, *_LABEL_NAMES):
                hint = " A model gets the label only under task=from_model."
            raise refuse(
                "model",
                f"Its forward takes {name}, and the data has no such input.{hint}\n"
                f"The data's inputs: {listing(list(data.inputs))}",
            )

"""The losses and metrics that `task.loss` and `task.metrics` name with `_target_`."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.plugins import Plugin, describe
from trainer.runtime.calling import Outputs
from trainer.schema.task.base import LossSpec, MetricSpec
from trainer.tasks.losses import one_each
from trainer.tasks.scoring import MetricWarning

_KEY = "task.loss"
_PROBABILITY_ARGUMENTS = {
    "y_score",
    "y_scores",
    "y_prob",
    "y_proba",
    "probas_pred",
    "pred_decision",
}
_IGNORED_CLASS = -100  # torch's default


class UserLoss:
    """A loss class or function, called so that it gives a sum and a count for each example."""

    def __init__(self, spec: LossSpec) -> None:
        if spec.args.get("reduction", "none") not in ("none", "mean"):
            reason = "The loss is always averaged over the examples of a step. Leave it out."
            raise refuse(f"{_KEY}.reduction", reason)
        arguments = {name: value for name, value in spec.args.items() if name != "reduction"}
        spec = spec.model_copy(update={"args": arguments})
        plugin = Plugin.for_function(_KEY, spec, {"reduction": "none"}, positional=2)
        if spec.target.startswith("torch."):  # they want tensors, which YAML cannot spell
            for name in ("weight", "pos_weight"):
                if _is_numbers(value := plugin.kwargs.get(name)):
                    plugin.kwargs[name] = torch.tensor(value, dtype=torch.float32)
        self._function = function = plugin.as_function()
        self.like_torch = "reduction" in plugin.parameters
        """Whether it takes one tensor of predictions, and gives a loss for each of their places."""
        if isinstance(function, nn.Module) and any(p.requires_grad for p in function.parameters()):
            reason = "Its parameters would not be trained. Put it in the model, under from_model."
            raise refuse(_KEY, reason)

    def __call__(self, outputs: Outputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        function, size = self._function, len(targets)
        losses = self.unreduced(outputs, targets)
        if (counts := _class_counts(function, targets)) is not None:
            return losses.reshape(size, -1).sum(dim=1), counts.reshape(size, -1).sum(dim=1)
        if self.like_torch and isinstance(losses, Tensor) and losses.shape == targets.shape:
            losses = losses.reshape(size, -1).mean(dim=1)
        losses = one_each(losses, size, "The loss")
        return losses, torch.ones_like(losses)

    def unreduced(self, outputs: Outputs, targets: Tensor) -> Any:
        """Call the loss, and return its values as they are."""
        function = self._function
        if isinstance(function, nn.Module):
            function.to(targets.device)
        if (
            isinstance(function, nn.NLLLoss)
            or getattr(function, "func", None) is functional.nll_loss
        ):
            # On logits it would have no minimum. Log-probabilities stay as they are.
            outputs = outputs.log_softmax(dim=1)
        return function(outputs, targets)


def _is_numbers(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float) for item in items)


def _class_counts(function: Any, targets: Tensor) -> Tensor | None:
    """What torch's losses of classes divide by: the targets not ignored, by their class weights."""
    if targets.is_floating_point():
        return None
    if isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss):
        weight, ignored = function.weight, function.ignore_index
    elif getattr(function, "func", None) in (functional.cross_entropy, functional.nll_loss):
        weight = function.keywords.get("weight")
        ignored = function.keywords.get("ignore_index", _IGNORED_CLASS)
    else:
        return None
    counted = targets != ignored
    return counted.float() if weight is None else counted * weight[torch.where(counted, targets, 0)]


class UserMetric:
    """A function of all of a split's labels and predictions, as in scikit-learn."""

    def __init__(self, key: str, spec: MetricSpec, weighted: bool) -> None:
        self.key, self.name = key, spec.logged_name
        self._function = Plugin.for_function(key, spec, {}, positional=2).as_function()
        parameters = _parameter_names(self._function)
        named = not _PROBABILITY_ARGUMENTS.isdisjoint(parameters[1:2])
        self.takes_probabilities = named if spec.probabilities == "auto" else spec.probabilities
        if weighted and "sample_weight" not in parameters:
            reason = f"{self.name} has no argument sample_weight, so it would ignore data.weight."
            raise refuse(key, reason)

    def __call__(self, true: Tensor, predicted: Tensor, weights: Tensor | None) -> Any:
        more = {} if weights is None else {"sample_weight": weights.numpy()}
        try:
            # An undefined value is logged as null, and needs no warning at every evaluation.
            with warnings.catch_warnings(action="ignore"):
                # Copies, as the next metric reads the same tensors.
                return self._function(true.numpy().copy(), predicted.numpy().copy(), **more)
        except ValueError as error:
            # scikit-learn's way to say that it is undefined, as for a negative predicted count.
            warnings.warn(f"{self.name} raised {describe(error)}", MetricWarning, stacklevel=1)
            return None


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters)
    except ValueError:  # written in C
        return []

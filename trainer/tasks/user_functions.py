"""The losses and metrics that `task.loss` and `task.metrics` name with `_target_`."""

import warnings
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.errors import refuse
from trainer.plugins import Plugin
from trainer.runtime.calling import Outputs
from trainer.schema.task import LossSpec, MetricSpec
from trainer.tasks.losses import one_each

_KEY = "task.loss"
_PROBABILITY_ARGUMENTS = (
    "y_score",
    "y_scores",
    "y_prob",
    "y_proba",
    "probas_pred",
    "pred_decision",
)


class UserLoss:
    """A loss class or function, called so that it gives a sum and a count for each example."""

    def __init__(self, spec: LossSpec) -> None:
        if spec.args.get("reduction", "none") not in ("none", "mean"):
            reason = "The loss is always averaged over the examples of a step. Leave it out."
            raise refuse(f"{_KEY}.reduction", reason)
        arguments = {name: value for name, value in spec.args.items() if name != "reduction"}
        spec = spec.model_copy(update={"args": arguments})
        plugin = Plugin.for_function(_KEY, spec, {"reduction": "none"}, positional=2)
        self._function = plugin.as_function()
        self._elementwise = "reduction" in plugin.parameters
        if isinstance(self._function, nn.Module) and any(
            parameter.requires_grad for parameter in self._function.parameters()
        ):
            reason = "Its parameters would not be trained. Put it in the model, under from_model."
            raise refuse(_KEY, reason)

    def __call__(self, outputs: Outputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        function, size = self._function, len(targets)
        if isinstance(function, nn.Module):
            function.to(targets.device)
        losses = function(outputs, targets)
        if (
            isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss)
            and not targets.is_floating_point()
        ):
            # Their own mean is over the targets that are not ignored, each by its class's weight.
            counts = (targets != function.ignore_index).to(losses.dtype)
            if function.weight is not None:
                counts = counts * function.weight[torch.where(counts > 0, targets, 0)]
            return losses.reshape(size, -1).sum(dim=1), counts.reshape(size, -1).sum(dim=1)
        if self._elementwise and isinstance(losses, Tensor) and losses.shape == targets.shape:
            losses = losses.reshape(size, -1).mean(dim=1)
        losses = one_each(losses, size, "The loss")
        return losses, torch.ones_like(losses)


def takes_log_rates(spec: object) -> bool:
    """Whether a loss makes the model's outputs the logarithm of what it predicts."""
    poisson = ("PoissonNLLLoss", "poisson_nll_loss")
    return (
        isinstance(spec, LossSpec)
        and spec.target.rpartition(".")[2] in poisson
        and spec.args.get("log_input", True) is True
    )


def metric_name(spec: MetricSpec) -> str:
    return spec.name or spec.target.rpartition(".")[2]


class UserMetric:
    """A function of all of a split's labels and predictions, as in scikit-learn."""

    def __init__(self, key: str, spec: MetricSpec) -> None:
        self.key, self.name = key, metric_name(spec)
        plugin = Plugin.for_function(key, spec, {}, positional=2)
        self._function, self._parameters = plugin.as_function(), plugin.parameters
        named = bool(set(self._parameters[1:2]) & set(_PROBABILITY_ARGUMENTS))
        self.takes_probabilities = named if spec.probabilities == "auto" else spec.probabilities

    def __call__(self, true: Tensor, predicted: Tensor, weights: Tensor | None) -> Any:
        more: dict[str, NDArray[Any]] = {}
        if weights is not None:
            if "sample_weight" not in self._parameters:
                reason = (
                    f"{self.name} has no argument sample_weight, so it would ignore data.weight."
                )
                raise refuse(self.key, reason)
            more["sample_weight"] = weights.numpy()
        # An undefined value is logged as null, and needs no warning at every evaluation.
        with warnings.catch_warnings(action="ignore"):
            return self._function(true.numpy(), predicted.numpy(), **more)

"""What the tasks share that compare a model's outputs with a label."""

import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.errors import Problems, did_you_mean
from trainer.runtime.calling import Forward, Outputs, call
from trainer.schema.task.base import LossSpec, MetricSpec, SupervisedSpec
from trainer.signature import MEMBERS, DataInfo
from trainer.tasks.base import Answers, Batch, Losses, Task
from trainer.tasks.losses import LOSS, OutputShapeError, example_losses
from trainer.tasks.scoring import as_json
from trainer.tasks.supervised.classes import ClassCounts, Weights, weights_meaning
from trainer.tasks.supervised.user_functions import UserLoss, UserMetric

_TOP_K = re.compile(r"top_\d+")
_LISTS = ("_per_class", "confusion_matrix")
_TRIVIAL_VALUES_AT_ONCE = 2**22
_LOSSES_OF_NUMBERS = {
    *("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "PoissonNLLLoss"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
}


class SupervisedTask(Task, ABC):
    """A task with a label. It checks the configured loss and metrics, and runs the user's own.

    A subclass gives the abstract methods, which see one tensor of outputs and one of targets.
    """

    name: str
    """As messages call it."""
    own_losses: Sequence[str]
    """The first is the default."""
    lower_is_better: Sequence[str] = ()
    class_weights: Weights | None = None
    loss_key = "task.loss"
    answers_ignore_padding = True

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        assert data.target is not None
        self.spec, self.data, self.target = spec, data, data.target
        self.counts = ClassCounts(data.examples, data.target.counts)
        self.loss = self.own_losses[0] if spec.loss == "auto" else spec.loss
        wanted = self.default_metrics() if spec.metrics == "auto" else spec.metrics
        self.own_metrics = list(
            dict.fromkeys(m for m in wanted if isinstance(m, str) and m != LOSS)
        )
        self._user_specs = {at: m for at, m in enumerate(wanted) if isinstance(m, MetricSpec)}
        self._user_names = [metric.logged_name for metric in self._user_specs.values()]
        numbers = [name for name in self.own_metrics if not name.endswith(_LISTS)]
        self.metric_names = [*numbers, *self._user_names]
        self.has_user_code = isinstance(self.loss, LossSpec) or bool(self._user_specs)
        if not isinstance(self.loss, LossSpec):
            self.score_dtype, self.losses_are_independent = torch.float64, True
        problems = Problems()
        self._check_loss(problems)
        self._check_metrics(problems)
        problems.raise_if_any()

    @abstractmethod
    def known_metrics(self) -> Sequence[str]: ...

    @abstractmethod
    def default_metrics(self) -> Sequence[str]: ...

    @abstractmethod
    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        """Put the outputs in the form that the other methods take, or raise `wrong_shape`."""

    @abstractmethod
    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        """Compute the built-in loss of `shaped` outputs."""

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        """Average the built-in loss over an ensemble's `[examples, members, outputs]`."""
        raise OutputShapeError(f"An ensemble cannot be trained for {self.name}.")

    def mean_outputs(self, members: Tensor) -> Tensor:
        """Average `[members, examples, ...]` of the outputs that predict the label."""
        if self.spec.outputs == "log_rates":
            return members.logsumexp(dim=0) - math.log(len(members))
        return members.mean(dim=0)

    def torch_layout(self, outputs: Tensor) -> Tensor:
        """Order the axes of `shaped` outputs as torch's losses want them, for the user's loss."""
        return outputs

    def loss_targets(self, targets: Tensor) -> Tensor:
        """Convert the targets to the type that torch's losses want, for the user's loss."""
        return targets.float()

    @abstractmethod
    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Reduce `shaped` outputs to what `measure` needs of each example."""

    @abstractmethod
    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        """Compute the configured metrics, the user's among them."""

    @abstractmethod
    def decode(self, outputs: Tensor) -> Answers:
        """Put `shaped` outputs of float64 into the label's own terms."""

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        """Return one example's outputs under the trivial predictor, or the one of least loss."""
        raise NotImplementedError(f"{self.name} has no trivial_predictor")

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        targets = batch[self.target.field]
        members = outputs.get(MEMBERS) if isinstance(outputs, Mapping) else None
        if not isinstance(self.loss, LossSpec):
            if members is not None:
                return self.members_loss(members, targets)
            return self.own_loss(self.shaped(self._main(outputs), targets), targets)
        if members is None:
            return self._call_user_loss(outputs, targets)
        repeated = targets.repeat_interleave(members.shape[1], dim=0)
        sums, counts = self._call_user_loss(members.flatten(0, 1), repeated)
        return sums.view(members.shape[:2]).mean(dim=1), counts.view(members.shape[:2]).mean(dim=1)

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        targets = batch[self.target.field]
        columns = self.columns(self.shaped(self._main(outputs), targets), targets)
        columns = columns.reshape(len(targets), -1).double()
        weights = batch.get(self.data.weight or "", columns.new_ones(len(targets)))
        return torch.cat([weights.double()[:, None], columns], dim=1)

    def metrics(self, rows: Tensor) -> dict[str, Any]:
        if rows.isnan().any():  # NaN outputs rank no class above another
            return dict.fromkeys([*self.own_metrics, *self._user_names])
        weights = rows[:, 0]
        return self.measure(rows[:, 1:], None if (weights == 1).all() else weights)

    def answer(self, model: Forward, batch: Batch) -> Answers:
        outputs = self._main(call(model, self.feed(batch)))
        return self.decode(self.shaped(outputs, None).double().cpu())

    def mean_of_members(self, members: Outputs) -> Outputs:
        main = self._main(members)
        if not isinstance(members, Mapping):
            return self.mean_outputs(main)
        plain = super().mean_of_members
        return {n: self.mean_outputs(t) if t is main else plain(t) for n, t in members.items()}

    def higher_is_better(self, metric: str) -> bool | None:
        if metric in self.own_metrics:
            return metric not in self.lower_is_better
        if (by_name := super().higher_is_better(metric)) is not None:
            return by_name
        functions = {spec.logged_name: spec.target for spec in self._user_specs.values()}
        return super().higher_is_better(functions.get(metric, ""))

    def perfect_score(self, metric: str) -> float | None:
        if metric in self.own_metrics:
            return float(metric == "perplexity" or metric not in self.lower_is_better)
        is_plain_loss = isinstance(self.loss, str) and not self.spec.label_smoothing
        return 0.0 if metric == LOSS and is_plain_loss else None

    def meaning(self, metric: str) -> str:
        for spec in self._user_specs.values():
            if metric == spec.logged_name:
                return _fingerprint(spec)
        if metric != LOSS:
            return ""
        if isinstance(self.loss, LossSpec):
            return _fingerprint(self.loss)
        settings = {"focal": self.spec.focal_gamma, "cross_entropy": self.spec.label_smoothing}
        setting = f" {settings[self.loss]}" if settings.get(self.loss) else ""
        return self.loss + setting + weights_meaning(self.class_weights)

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        size = max(1, _TRIVIAL_VALUES_AT_ONCE // math.prod(self.trivial_outputs(False).shape))
        pieces = zip(*(tensor.split(size) for tensor in labels.values()), strict=True)
        batches = [dict(zip(labels, piece, strict=True)) for piece in pieces]

        def outputs(batch: Batch, for_loss: bool) -> Tensor:
            one = self.trivial_outputs(for_loss).to(self.score_dtype)
            return one.expand(len(batch[self.target.field]), *one.shape)

        found = self.metrics(torch.cat([self.score(outputs(b, False), b) for b in batches]))
        # Any other loss of the user's may read outputs that only their model has.
        if not isinstance(self.loss, LossSpec) or self._user_loss.like_torch:
            losses = [example_losses(self, outputs(batch, True), batch) for batch in batches]
            total = sum(each.sums.double().sum() for each in losses)
            found = {LOSS: total / sum(each.counts.double().sum() for each in losses)} | found
        return {name: as_json(value) for name, value in found.items()}

    # The user's code is imported on first use, as predicting needs none of it.
    @cached_property
    def user_metrics(self) -> list[UserMetric]:
        specs, weighted = self._user_specs.items(), bool(self.data.weight)
        return [UserMetric(f"task.metrics.{at}", spec, weighted) for at, spec in specs]

    @cached_property
    def _user_loss(self) -> UserLoss:
        assert isinstance(self.loss, LossSpec)
        return UserLoss(self.loss)

    def _call_user_loss(self, outputs: Outputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Call the user's loss: one like torch's on the prediction, any other on all outputs."""
        if self._user_loss.like_torch:
            outputs = self.torch_layout(self.shaped(self._main(outputs), targets))
        elif isinstance(outputs, Tensor) and outputs.numel() == targets.numel():
            # Or `[examples, 1]` would broadcast against `[examples]`.
            outputs = self.shaped(outputs, targets)
        return self._user_loss(outputs, self.loss_targets(targets))

    def _main(self, outputs: Outputs) -> Tensor:
        """The output that predicts the label."""
        names = (self.target.field, "logits", "prediction")
        if isinstance(outputs, Mapping):
            if not (found := [name for name in names if name in outputs]):
                raise OutputShapeError(
                    f"It returns {', '.join(outputs)}. Name the prediction {' or '.join(names)}, "
                    "or give the model its own loss, with task=from_model."
                )
            outputs = outputs[found[0]]
        if not isinstance(outputs, Tensor):
            kind = type(outputs).__name__
            raise OutputShapeError(
                f"It returns a {kind}, and not a tensor or a mapping of tensors."
            )
        return outputs

    def wrong_shape(self, outputs: Tensor, wanted: str, hint: str = "") -> OutputShapeError:
        reason = f"The task needs {wanted} for an example; it gives {list(outputs.shape[1:])}."
        return OutputShapeError(f"{reason} {hint}".rstrip())

    def _check_loss(self, problems: Problems) -> None:
        spec, loss = self.spec, self.loss
        if isinstance(loss, str) and loss not in self.own_losses:
            other = "classification" if self.name == "regression" else "regression"
            of_masks = loss.startswith("dice") or self.name == "segmentation"
            way = "" if of_masks else f", or set task.type={other}"
            usable = " or ".join(self.own_losses)
            problems.add("task.loss", f"{loss} does not suit {self.name}. Use {usable}{way}.")
        path = loss.target if isinstance(loss, LossSpec) else ""
        name = path.rpartition(".")[2] if path.startswith("torch.") else ""
        if self.name == "classification" and name in _LOSSES_OF_NUMBERS:
            reason = f"{name} is for numbers, and the label was read as classes."
            problems.add("task.loss", f"{reason} Set task.type=regression.")
        if spec.label_smoothing and loss != "cross_entropy":
            problems.add("task.label_smoothing", "It is for task.loss=cross_entropy.")
        if spec.focal_gamma != SupervisedSpec().focal_gamma and loss != "focal":
            problems.add("task.focal_gamma", "It is for task.loss=focal.")
        if "quantiles" in spec.stated() and loss != "quantile":
            problems.add("task.quantiles", "It is for task.loss=quantile.")
        if spec.class_weights and not (self.target.classes and self.counts.by_class):
            kind = self.target.kind
            reason = f"It needs the classes of training data, and this {kind} task has none."
            problems.add("task.class_weights", reason)
        elif spec.class_weights and isinstance(loss, LossSpec):
            problems.add("task.class_weights", "It is for a built-in loss. Weigh within your own.")
        binary = self.name == "classification" and len(self.target.classes) == 2
        if spec.positive_class is not None and not binary:
            problems.add(
                "task.positive_class", "It is for classification with exactly two classes."
            )
        if spec.threshold is not None and not (binary or self.name == "multilabel"):
            problems.add("task.threshold", "It is for exactly two classes, and for multilabel.")

    def _check_metrics(self, problems: Problems) -> None:
        known = self.known_metrics()
        for name in self.own_metrics:
            if name not in known:
                problems.add("task.metrics", _why_not(name, known, self.name))
        taken = {LOSS, *self.own_metrics}
        for at, spec in self._user_specs.items():
            if (name := spec.logged_name) in taken:
                reason = f"Another metric is logged as {name}. Give this one a `name`."
                problems.add(f"task.metrics.{at}", reason)
            taken.add(name)


def _fingerprint(spec: LossSpec | MetricSpec) -> str:
    return f"{spec.target} {hashlib.sha256(spec.model_dump_json().encode()).hexdigest()[:8]}"


def _why_not(name: str, known: Sequence[str], task: str) -> str:
    top = [metric for metric in known if _TOP_K.fullmatch(metric)]
    listed = [metric for metric in known if metric not in top]
    if top:
        listed.append(f"{top[0]} to {top[-1]}")
    if top and _TOP_K.fullmatch(name):
        reason = f'There is no "{name}" with {len(top)} classes.'
    else:
        reason = f'There is no metric "{name}" for {task}.{did_you_mean(name, known)}'
    return f"{reason}\nThe metrics of {task}: {', '.join(listed)}"

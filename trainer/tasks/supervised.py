"""What the tasks share that compare a model's outputs with a label."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.errors import Problems, did_you_mean, refuse
from trainer.runtime.calling import Forward, Outputs, call
from trainer.schema.task import LossSpec, MetricSpec, SupervisedSpec
from trainer.signature import MEMBERS, DataInfo
from trainer.tasks.base import Answers, Batch, Losses, Task
from trainer.tasks.losses import LOSS, OutputShapeError
from trainer.tasks.scoring import score_batch, summarize
from trainer.tasks.user_functions import UserLoss, UserMetric, metric_name
from trainer.tasks.weights import ClassCounts

_TOP_K = re.compile(r"top_\d+")


class SupervisedTask(Task, ABC):
    """Checks the configured loss and metrics, and runs the user's own in place of the built-in."""

    name: str
    own_losses: Sequence[str]
    """The first is the default."""
    lower_is_better: Sequence[str] = ()
    trivial_predictor: str
    """In words, the baseline's answer. It was fitted on the training split."""
    positive_class: int | None = None
    """Of two classes, the one that `f1` and its like are about."""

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
        self.metric_names = [*self.own_metrics, *map(metric_name, self._user_specs.values())]
        if not isinstance(self.loss, LossSpec):
            self.score_dtype = torch.float64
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
        """The outputs in the form that the other methods take. Raises `OutputShapeError`."""

    @abstractmethod
    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        """The built-in loss of `shaped` outputs."""

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        """The mean of the built-in loss over an ensemble's `[examples, members, outputs]`."""
        raise OutputShapeError(f"An ensemble cannot be trained for {self.name}.")

    @abstractmethod
    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each example, what `measure` needs of its `shaped` outputs."""

    @abstractmethod
    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        """The configured metrics, the user's among them."""

    @abstractmethod
    def decode(self, outputs: Tensor) -> Answers:
        """`shaped` outputs of float64, in the label's own terms."""

    @abstractmethod
    def trivial_outputs(self, for_loss: bool) -> Tensor:
        """One example's outputs under the trivial predictor, or under the one of least loss."""

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        targets = batch[self.target.field]
        members = outputs.get(MEMBERS) if isinstance(outputs, Mapping) else None
        if not isinstance(self.loss, LossSpec):
            if members is not None:
                return self.members_loss(members, targets)
            return self.own_loss(self.shaped(self._main(outputs), targets), targets)
        if members is None:
            return self._user_loss(*self.loss_arguments(outputs, targets))
        repeated = targets.repeat_interleave(members.shape[1], dim=0)
        sums, counts = self._user_loss(*self.loss_arguments(members.flatten(0, 1), repeated))
        return sums.view(members.shape[:2]).mean(dim=1), counts.view(members.shape[:2]).mean(dim=1)

    def loss_arguments(self, outputs: Outputs, targets: Tensor) -> tuple[Outputs, Tensor]:
        """The outputs and targets as the user's loss gets them."""
        return outputs, targets

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        targets = batch[self.target.field]
        columns = self.columns(self.shaped(self._main(outputs), targets), targets)
        columns = columns.reshape(len(targets), -1).double()
        weights = batch.get(self.data.weight or "", columns.new_ones(len(targets)))
        return torch.cat([weights.double()[:, None], columns], dim=1)

    def metrics(self, rows: Tensor) -> dict[str, Any]:
        if rows.isnan().any():  # NaN outputs rank no class above another
            return dict.fromkeys(self.metric_names)
        weights = rows[:, 0]
        return self.measure(rows[:, 1:], None if (weights == 1).all() else weights)

    def answer(self, model: Forward, batch: Batch) -> Answers:
        outputs = self._main(call(model, self.feed(batch)))
        return self.decode(self.shaped(outputs, None).double().cpu())

    def higher_is_better(self, metric: str) -> bool | None:
        if metric in self.own_metrics:
            return metric not in self.lower_is_better
        return super().higher_is_better(metric)

    def meaning(self, metric: str) -> str:
        for spec in self._user_specs.values():
            if metric == metric_name(spec):
                return _fingerprint(spec)
        if metric != LOSS:
            return ""
        if isinstance(self.loss, LossSpec):
            return _fingerprint(self.loss)
        settings = {"focal": self.spec.focal_gamma, "cross_entropy": self.spec.label_smoothing}
        return f"{self.loss} {settings[self.loss]}" if settings.get(self.loss) else self.loss

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        """The metrics of the trivial predictor on a split's targets and weights."""
        size = len(labels[self.target.field])

        def answering(outputs: Tensor) -> dict[str, Any]:
            outputs = outputs.to(self.score_dtype).expand(size, *outputs.shape)
            return summarize(self, score_batch(self, outputs, labels))

        found = answering(self.trivial_outputs(for_loss=False))
        if self.spec.class_weights:
            found[LOSS] = answering(self.trivial_outputs(for_loss=True))[LOSS]
        return found

    # The user's code is imported on first use, as predicting needs none of it.
    @cached_property
    def user_metrics(self) -> list[UserMetric]:
        return [UserMetric(f"task.metrics.{at}", spec) for at, spec in self._user_specs.items()]

    @cached_property
    def _user_loss(self) -> UserLoss:
        assert isinstance(self.loss, LossSpec)
        return UserLoss(self.loss)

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

    def wrong_shape(self, outputs: Tensor) -> OutputShapeError:
        wanted = f"{self.target.width:,} outputs"
        if self.target.shape and self.target.kind != "multilabel":
            each = "" if self.name == "regression" else f", with {wanted} for each"
            wanted = f"an output for a target of shape {list(self.target.shape)}{each}, in"
        found = list(outputs.shape[1:])
        return OutputShapeError(f"The task needs {wanted} an example; it gives {found}.")

    def _check_loss(self, problems: Problems) -> None:
        spec, loss = self.spec, self.loss
        if isinstance(loss, str) and loss not in self.own_losses:
            other = "classification" if self.name == "regression" else "regression"
            problems.add(
                "task.loss",
                f"{loss} does not suit {self.name}. Use {' or '.join(self.own_losses)}, "
                f"or set task.type={other}.",
            )
        if spec.label_smoothing and loss != "cross_entropy":
            problems.add("task.label_smoothing", "It is for task.loss=cross_entropy.")
        if spec.focal_gamma != SupervisedSpec().focal_gamma and loss != "focal":
            problems.add("task.focal_gamma", "It is for task.loss=focal.")
        if spec.class_weights and not (self.target.classes and self.counts.by_class):
            reason = f"It needs the classes of training data, and this {self.name} task has none."
            problems.add("task.class_weights", reason)
        elif spec.class_weights and isinstance(loss, LossSpec):
            problems.add("task.class_weights", "It is for a built-in loss. Weigh within your own.")
        binary = self.name == "classification" and len(self.target.classes) == 2
        if spec.positive_class is not None and not binary:
            problems.add(
                "task.positive_class", "It is for classification with exactly two classes."
            )

    def _check_metrics(self, problems: Problems) -> None:
        known = self.known_metrics()
        for name in self.own_metrics:
            if name not in known:
                problems.add("task.metrics", _why_not(name, known, self.name))
        names = [LOSS, *self.metric_names]
        for at, spec in self._user_specs.items():
            if names.count(name := metric_name(spec)) > 1:
                reason = f"Another metric is logged as {name}. Give this one a `name`."
                raise refuse(f"task.metrics.{at}", reason)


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

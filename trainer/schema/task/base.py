"""What the nodes of all tasks share."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from trainer.schema.base import Auto, Role, Spec, Text
from trainer.schema.custom import TargetSpec

# YAML reads the class `1` as a number.
ClassName = Annotated[Text, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
ClassWeights = Literal["balanced"] | dict[ClassName, Annotated[float, Field(ge=1e-6, le=1e6)]]


BuiltInLoss = Literal[
    "auto",
    "cross_entropy",
    "focal",
    "mse",
    "mae",
    "huber",
    "quantile",
    "dice",
    "dice_cross_entropy",
]
Levels = Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1, max_length=99)]


class LabelRequest(NamedTuple):
    """What a task asks of the data's label."""

    kind: str = "auto"
    """A `Target.kind`, or `auto` to infer it."""
    required: bool = True
    scaled: bool = True
    """Whether a numeric label is standardized. Code of the user's gets it in its own units."""
    quantiles: tuple[float, ...] = ()
    """The levels at which a numeric label is predicted, if its mean is not."""
    heads: tuple[tuple[str, "LabelRequest"], ...] = ()
    """Of several labels, what is asked of those that the config names."""


class LossSpec(TargetSpec):
    """A `torch.nn` loss, or a function `(outputs, targets)` that gives each example a number."""


class MetricSpec(TargetSpec):
    """A function `(y_true, y_pred)`, or `(y_true, y_score)` for probabilities."""

    name: Annotated[str, Field(pattern=r"^[\w.@-]+$")] | None = None
    """What it is logged as. By default, the function's name."""

    probabilities: Auto | bool = "auto"
    """Whether it takes probabilities. `auto` goes by the name of its second argument."""

    @property
    def logged_name(self) -> str:
        return self.name or self.target.rpartition(".")[2]


class BaseTaskSpec(Spec):
    """What the node of every task has."""

    if TYPE_CHECKING:
        type: Any = None  # Each subclass declares its own.

    label: ClassVar[LabelRequest] = LabelRequest()

    @property
    def label_request(self) -> LabelRequest:
        return self.label

    @property
    def has_own_loss(self) -> bool:
        """Whether the loss is the user's code."""
        return self.type in ("from_model", "custom")


class SupervisedSpec(BaseTaskSpec):
    """What every task has that compares a model's outputs with a label."""

    loss: BuiltInLoss | LossSpec = "auto"
    """`auto` is `cross_entropy` for classes and `mse` for numbers. `_target_` names your own.

    For masks it is `dice_cross_entropy`, the sum of `dice` and `cross_entropy`.
    """

    quantiles: Annotated[Levels, Role.FIXED] = Field(default_factory=lambda: [0.05, 0.5, 0.95])
    """For `quantile`: the levels to predict. To two or more, the median is added."""

    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """For `cross_entropy`: the share of each label that is spread evenly over all classes."""

    focal_gamma: Annotated[float, Field(ge=0, le=100)] = 2.0
    """For `focal`: an example's cross-entropy is multiplied by `(1 - p)` to this power."""

    class_weights: ClassWeights | None = None
    """Weights in the loss: `balanced`, or by class, as in `{fraud: 10}`, with 1 for the rest."""

    metrics: Annotated[list[Text | MetricSpec] | Auto, Role.NEUTRAL] = "auto"
    """What each evaluation reports besides the loss. `auto` adds some that show a rare class."""

    final_answer: Annotated[Literal["auto", False] | Text, Role.NEUTRAL] = "auto"
    """For `exact_match`: the text after which an answer's result stands. `false` compares it all.

    `auto` is `####`, as in GSM8K, if the last line of every answer in the split has that.
    """

    positive_class: Annotated[ClassName | None, Role.NEUTRAL] = None
    """Of two classes, the one that `precision`, `recall`, `f1` and `average_precision` are about.

    By default the larger number, the one that is not a "no", or a clearly rarer one.
    """

    threshold: Annotated[Annotated[float, Field(gt=0, lt=1)] | Auto | None, Role.NEUTRAL] = None
    """For two classes and multilabel: the probability above which a class is predicted, if not 0.5.

    `auto` chooses it on the validation set, by `objective.metric`.
    """

    @property
    def label_request(self) -> LabelRequest:
        return self.label._replace(scaled=not self.has_own_loss, quantiles=self.levels)

    def stated(self) -> dict[str, Any]:
        """The keys that every task with a label has, where they differ from their defaults."""
        usual = SupervisedSpec()
        return {name: getattr(self, name) for name, value in usual if getattr(self, name) != value}

    @property
    def levels(self) -> tuple[float, ...]:
        """The levels of the predicted quantiles, ascending. Empty under other losses."""
        levels = set(self.quantiles if self.loss == "quantile" else ())
        return tuple(sorted(levels | {0.5} if len(levels) > 1 else levels))

    @property
    def has_own_loss(self) -> bool:
        return isinstance(self.loss, LossSpec)

    @property
    def outputs(self) -> Literal["plain", "log_rates", "log_odds", "probabilities"]:
        """What the loss makes a model's outputs stand for. Some of torch's change that."""
        if not isinstance(loss := self.loss, LossSpec):
            return "plain"
        name = loss.target.rpartition(".")[2]
        if name in ("PoissonNLLLoss", "poisson_nll_loss") and loss.args.get("log_input", True):
            return "log_rates"
        if name in ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"):
            return "log_odds"
        return "probabilities" if name in ("BCELoss", "binary_cross_entropy") else "plain"

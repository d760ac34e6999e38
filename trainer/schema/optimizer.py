"""`optimizer`: the update rule. The rules and their defaults are PyTorch's, unless noted."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trainer.schema.base import Count, Role, Spec, Text, union_of
from trainer.schema.custom import CustomSpec

Decay = Annotated[float, Field(ge=0, lt=1)]


class GroupSpec(Spec):
    """Other settings for some parameters."""

    match: Text
    """A pattern of parameter names, such as `*.bias`. It must match at least one."""

    lr: float | None = Field(default=None, ge=0)
    """In place of `optimizer.lr`. The schedule scales it too."""

    weight_decay: float | None = Field(default=None, ge=0)
    """In place of `optimizer.weight_decay`."""


class RuleSpec(Spec):
    """What every built-in optimizer has."""

    if TYPE_CHECKING:
        type: Any = None  # Each subclass declares its own.

    lr: float = Field(default=1e-3, gt=0)
    """The learning rate at the schedule's peak. A model may bring its own default."""

    weight_decay: float = Field(default=0.0, ge=0)
    """Added to the gradient, as an L2 penalty."""

    clip_norm: float | None = Field(default=None, gt=0)
    """Scale the whole gradient down to this norm when it is longer."""

    groups: list[GroupSpec] = Field(default_factory=list)
    """Settings by parameter name. A parameter belongs to the first group that matches it."""

    centralize: bool | list[Text] = False
    """Subtract each row's mean from the gradient of every weight, or of those that patterns name.

    As in MindSpore, it applies where a weight's second axis is a multiple of 16 long.
    """


class BaseAdamSpec(RuleSpec):
    betas: list[Decay] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    """Decay rates of the gradient's running mean and of its square's."""

    eps: float = Field(default=1e-8, gt=0)
    """Added to the denominator."""

    bias_correction: Literal["moments", "rate", "none"] = "moments"
    """What makes up for the running means' start at zero. PyTorch corrects the `moments`.

    `rate` scales the step instead, which leaves `eps` uncorrected, as MindSpore's `Adam` does. Its
    `AdamWeightDecay` has `none`.
    """


class AdamWSpec(BaseAdamSpec):
    """Adam with decoupled weight decay."""

    type: Annotated[Literal["adamw"], Role.FIXED] = "adamw"

    weight_decay: float = Field(default=0.01, ge=0)
    """Each step shrinks the weights by `lr * weight_decay`."""


class AdamSpec(BaseAdamSpec):
    """Adam."""

    type: Annotated[Literal["adam"], Role.FIXED] = "adam"


class MuonGroupSpec(GroupSpec):
    """Other settings for some parameters."""

    rule: Literal["muon", "adamw"] | None = None
    """Which of the two updates them. By default, that goes by each one's role in the model."""


class MuonSpec(BaseAdamSpec):
    """Muon for the hidden matrices, and AdamW for embeddings, heads, norms and biases.

    Muon's steps are scaled to the size of AdamW's, as by PyTorch's `match_rms_adamw`. So one `lr`
    serves both, and `betas` and `eps` are AdamW's.
    """

    type: Annotated[Literal["muon"], Role.FIXED] = "muon"

    weight_decay: float = Field(default=0.01, ge=0)
    """Each step shrinks the weights by `lr * weight_decay`. PyTorch's default is 0.1."""

    groups: Annotated[list[MuonGroupSpec], Role.FIXED] = Field(default_factory=list)  # type: ignore[assignment]
    """Settings by parameter name. A parameter belongs to the first group that matches it."""

    momentum: Decay = 0.95
    """Decay rate of the running mean of a matrix's gradient."""

    nesterov: bool = True
    """Use Nesterov's form of momentum."""

    ns_steps: Annotated[Count, Field(le=20)] = 5
    """Newton-Schulz iterations, which orthogonalize each update. Fewer take less time."""


class SgdSpec(RuleSpec):
    """Stochastic gradient descent."""

    type: Annotated[Literal["sgd"], Role.FIXED] = "sgd"

    lr: float = Field(default=0.01, gt=0)
    """The learning rate at the schedule's peak. PyTorch's default is 0.001."""

    momentum: Decay = 0.0
    """The share of the last update that carries over."""

    nesterov: bool = False
    """Use Nesterov's form of momentum."""

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum. Set optimizer.momentum=0.9, for example.")
        return self


class RmspropSpec(RuleSpec):
    """RMSprop."""

    type: Annotated[Literal["rmsprop"], Role.FIXED] = "rmsprop"

    lr: float = Field(default=1e-3, gt=0)
    """The learning rate at the schedule's peak. PyTorch's default is 0.01."""

    alpha: Decay = 0.99
    """Decay rate of the squared gradient's running mean."""

    momentum: Decay = 0.0
    """The share of the last update that carries over."""

    eps: float = Field(default=1e-8, gt=0)
    """Added to the denominator."""


class AdagradSpec(RuleSpec):
    """Adagrad."""

    type: Annotated[Literal["adagrad"], Role.FIXED] = "adagrad"

    lr: float = Field(default=0.01, gt=0)
    """The learning rate at the schedule's peak."""

    eps: float = Field(default=1e-10, gt=0)
    """Added to the denominator."""


class CustomOptimizerSpec(CustomSpec):
    """A third-party `torch.optim.Optimizer`, named by `optimizer._target_`. It runs eagerly."""

    lr: float = Field(default=1e-3, gt=0)
    """The learning rate at the schedule's peak."""

    clip_norm: float | None = Field(default=None, gt=0)
    """Scale the whole gradient down to this norm when it is longer."""

    groups: Annotated[list[GroupSpec], Role.FIXED] = Field(default_factory=list)
    """Settings by parameter name. A parameter belongs to the first group that matches it."""


if TYPE_CHECKING:
    OptimizerSpec = RuleSpec | CustomOptimizerSpec
else:
    OptimizerSpec = union_of(Spec, __name__, default=AdamWSpec)

"""Update rules over one flat vector of weights.

They follow `torch.optim`, whose own classes cannot be traced into the step's graph. Every number
arrives as a tensor, so one compiled graph serves all learning rates.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from trainer.schema.optimizer import (
    AdagradSpec,
    AdamSpec,
    BaseAdamSpec,
    RmspropSpec,
    RuleSpec,
    SgdSpec,
)

Tensors = Sequence[Tensor]


class Rule(ABC):
    """The elementwise arithmetic of an optimizer."""

    slots: tuple[str, ...]
    """The rule's state: a vector like the weights for each name, which starts as zeros."""

    decoupled_decay = False
    """Whether weight decay shrinks the weights, where it would otherwise add to the gradient."""

    @abstractmethod
    def numbers(self, update: int) -> tuple[float, ...]:
        """The scalars that `direction` needs for an update, counted from 1."""

    @abstractmethod
    def direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        """Move the slots on, and give what to subtract from the weights at a learning rate of 1.

        It may overwrite `gradient`, and the caller may overwrite the result.
        """


class Adam(Rule):
    """Adam, and AdamW, whose weight decay is decoupled."""

    slots = ("mean", "square")

    def __init__(self, spec: BaseAdamSpec) -> None:
        self.first, self.second = spec.betas
        self.eps = spec.eps
        self.correction = spec.bias_correction
        self.decoupled_decay = not isinstance(spec, AdamSpec)

    def numbers(self, update: int) -> tuple[float, ...]:
        # Both bias corrections are folded into two scalars, to spare the kernel a division.
        root = math.sqrt(1 - self.second**update)
        gain = root / (1 - self.first**update)
        gain = 1.0 if self.correction == "none" else gain
        eps = self.eps * root if self.correction == "moments" else self.eps
        return 1 - self.first, 1 - self.second, gain, eps

    def direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        mean, square = slots
        mean_rate, square_rate, gain, eps = numbers
        mean.add_((gradient - mean).mul_(mean_rate))
        square.add_(gradient.mul_(gradient).sub_(square).mul_(square_rate))
        return (gain * mean).div_(square.sqrt().add_(eps))


class Sgd(Rule):
    """Stochastic gradient descent with momentum, plain or Nesterov's."""

    slots = ("momentum",)

    def __init__(self, spec: SgdSpec) -> None:
        self.spec = spec

    def numbers(self, update: int) -> tuple[float, ...]:
        return (self.spec.momentum,)

    def direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        (momentum,) = numbers
        velocity = slots[0].mul_(momentum).add_(gradient)
        return gradient.add_(momentum * velocity) if self.spec.nesterov else velocity.clone()


class Rmsprop(Rule):
    """RMSprop with momentum."""

    slots = ("square", "momentum")

    def __init__(self, spec: RmspropSpec) -> None:
        self.spec = spec

    def numbers(self, update: int) -> tuple[float, ...]:
        return 1 - self.spec.alpha, self.spec.momentum, self.spec.eps

    def direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        square, velocity = slots
        square_rate, momentum, eps = numbers
        square.add_((gradient * gradient).sub_(square).mul_(square_rate))
        return velocity.mul_(momentum).add_(gradient.div_(square.sqrt().add_(eps))).clone()


class Adagrad(Rule):
    """Adagrad, with no decay of the rate."""

    slots = ("square",)

    def __init__(self, spec: AdagradSpec) -> None:
        self.spec = spec

    def numbers(self, update: int) -> tuple[float, ...]:
        return (self.spec.eps,)

    def direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        square = slots[0].add_(gradient * gradient)
        return gradient.div_(square.sqrt().add_(numbers[0]))


def build_rule(spec: RuleSpec) -> Rule:
    match spec:
        case BaseAdamSpec():
            return Adam(spec)
        case SgdSpec():
            return Sgd(spec)
        case RmspropSpec():
            return Rmsprop(spec)
        case AdagradSpec():
            return Adagrad(spec)
    raise NotImplementedError(spec.type)

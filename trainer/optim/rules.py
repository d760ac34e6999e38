"""Update rules over one flat vector of weights.

They follow `torch.optim`, whose own classes cannot be traced into the step's graph. Every number
arrives as a tensor, so one compiled graph serves all learning rates.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from trainer.spec.optimizer import (
    AdagradSpec,
    AdamSpec,
    AdamWSpec,
    RmspropSpec,
    RuleSpec,
    SgdSpec,
)

Tensors = Sequence[Tensor]


class Rule(ABC):
    slots: tuple[str, ...]
    """The rule's state: a vector like the weights for each name, which starts as zeros."""

    decoupled_decay = False
    """Whether weight decay shrinks the weights, where it would otherwise add to the gradient."""

    @abstractmethod
    def numbers(self, update: int) -> tuple[float, ...]:
        """The scalars that `direction` needs for an update, counted from 1."""

    @abstractmethod
    def direction(
        self, gradient: Tensor, slots: Tensors, numbers: Tensors
    ) -> tuple[Tensor, Tensors]:
        """What to subtract from the weights at a learning rate of 1, and the new slots."""


class Adam(Rule):
    slots = ("mean", "square")

    def __init__(self, spec: AdamSpec | AdamWSpec) -> None:
        self.first, self.second = spec.betas
        self.eps = spec.eps
        self.decoupled_decay = isinstance(spec, AdamWSpec)

    def numbers(self, update: int) -> tuple[float, ...]:
        # Both bias corrections are folded into two scalars, to spare the kernel a division.
        root = math.sqrt(1 - self.second**update)
        gain = root / (1 - self.first**update)
        return 1 - self.first, 1 - self.second, gain, self.eps * root

    def direction(
        self, gradient: Tensor, slots: Tensors, numbers: Tensors
    ) -> tuple[Tensor, Tensors]:
        mean, square = slots
        mean_rate, square_rate, gain, eps = numbers
        mean = mean + mean_rate * (gradient - mean)
        square = square + square_rate * (gradient * gradient - square)
        return gain * mean / (square.sqrt() + eps), (mean, square)


class Sgd(Rule):
    slots = ("momentum",)

    def __init__(self, spec: SgdSpec) -> None:
        self.spec = spec

    def numbers(self, update: int) -> tuple[float, ...]:
        return (self.spec.momentum,)

    def direction(
        self, gradient: Tensor, slots: Tensors, numbers: Tensors
    ) -> tuple[Tensor, Tensors]:
        (momentum,) = numbers
        velocity = momentum * slots[0] + gradient
        return gradient + momentum * velocity if self.spec.nesterov else velocity, (velocity,)


class Rmsprop(Rule):
    slots = ("square", "momentum")

    def __init__(self, spec: RmspropSpec) -> None:
        self.spec = spec

    def numbers(self, update: int) -> tuple[float, ...]:
        return 1 - self.spec.alpha, self.spec.momentum, self.spec.eps

    def direction(
        self, gradient: Tensor, slots: Tensors, numbers: Tensors
    ) -> tuple[Tensor, Tensors]:
        square, velocity = slots
        square_rate, momentum, eps = numbers
        square = square + square_rate * (gradient * gradient - square)
        velocity = momentum * velocity + gradient / (square.sqrt() + eps)
        return velocity, (square, velocity)


class Adagrad(Rule):
    slots = ("square",)

    def __init__(self, spec: AdagradSpec) -> None:
        self.spec = spec

    def numbers(self, update: int) -> tuple[float, ...]:
        return (self.spec.eps,)

    def direction(
        self, gradient: Tensor, slots: Tensors, numbers: Tensors
    ) -> tuple[Tensor, Tensors]:
        square = slots[0] + gradient * gradient
        return gradient / (square.sqrt() + numbers[0]), (square,)


def build_rule(spec: RuleSpec) -> Rule:
    match spec:
        case AdamWSpec() | AdamSpec():
            return Adam(spec)
        case SgdSpec():
            return Sgd(spec)
        case RmspropSpec():
            return Rmsprop(spec)
        case AdagradSpec():
            return Adagrad(spec)

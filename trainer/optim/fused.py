"""Adam's update as one of torch's kernels, which reads and writes each number once."""

from itertools import accumulate

from torch import Tensor

from trainer.optim.optimizer import RuleOptimizer, Shapes
from trainer.optim.rules import Tensors
from trainer.runtime.device import is_eager_on_gpu, is_readable
from trainer.schema.optimizer import AdamSpec, AdamWSpec
from trainer.torch_internals import fused_adam, fused_adamw


class FusedAdam(RuleOptimizer):
    """Adam or AdamW. A trace, and the rows of an embedding table, take the plain rule."""

    spec: AdamSpec | AdamWSpec

    def __init__(self, spec: AdamSpec | AdamWSpec, shapes: Shapes) -> None:
        super().__init__(spec, shapes)
        self._kernel = fused_adamw if self._rule.decoupled_decay else fused_adam
        self._pieces: dict[int, list[slice]] = {}
        ends = accumulate(size for _, size in self._spans)
        for (group, size), end in zip(self._spans, ends, strict=True):
            if size:
                self._pieces.setdefault(group, []).append(slice(end - size, end))

    def over(self, shapes: Shapes) -> "FusedAdam":
        return FusedAdam(self.spec, shapes)

    def numbers(self, update: int, factor: float) -> list[float]:
        return [*super().numbers(update, factor), update]

    def _direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        return super()._direction(gradient, slots, numbers[:-1])

    def fuses(self, weights: Tensor) -> bool:
        return is_readable(weights) or is_eager_on_gpu(weights)

    def update_fused(
        self,
        vectors: Tensors,
        numbers: Tensors,
        divisor: Tensor,
        skips: Tensor | None,
    ) -> None:
        (first, second), eps = self.spec.betas, self.spec.eps
        for group, pieces in self._pieces.items():
            whole = len(self._spans) == 1
            weights, gradient, means, squares = (
                [each] if whole else [each[piece] for piece in pieces] for each in vectors
            )
            self._kernel(
                weights,
                gradient,
                means,
                squares,
                [],
                [numbers[-1]] * len(pieces),
                lr=numbers[group],
                beta1=first,
                beta2=second,
                weight_decay=self._decays[group],
                eps=eps,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=skips,
            )

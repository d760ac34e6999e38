"""What the engine needs from a task."""

from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor


class Task(Protocol):
    @property
    def output_width(self) -> int:
        """The size of the model's last layer."""

    @property
    def positive_class(self) -> int | None:
        """Of two classes, the one that `f1` and its like are about."""

    @property
    def trivial_predictor(self) -> str:
        """In words, what it answers. It was fitted on the training split."""

    def losses(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Per example, the summed loss and the count that it stands for. It is traced.

        In training, an ensemble's outputs are [batch, members, outputs].
        """

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A row of float64 per example, with all that `metrics` needs of it."""

    def metrics(self, scores: Tensor) -> dict[str, Any]:
        """`loss` and the configured metrics, from the rows of all examples, as plain JSON."""

    def diagnose(self, scores: Tensor) -> dict[str, Any]:
        """Where the model errs, for the report, from the same rows. It may be empty."""

    def directions(self) -> dict[str, bool]:
        """For each metric that is one number, whether higher is better."""

    def meaning(self, metric: str) -> str:
        """What a metric depends on besides its name. Only values of one meaning can be compared."""

    def trivial_metrics(self, targets: NDArray[Any]) -> dict[str, Any]:
        """`metrics` for the trivial predictor."""


def by_member(outputs: Tensor) -> Tensor:
    """Outputs as [batch, members, outputs] in float32. A lone model is an ensemble of one."""
    return outputs.float() if outputs.dim() == 3 else outputs.float().unsqueeze(1)

"""What the engine needs from a task."""

from typing import Any, Protocol

from torch import Tensor


class Task(Protocol):
    @property
    def output_width(self) -> int:
        """The size of the model's last layer."""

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


def by_member(outputs: Tensor) -> Tensor:
    """Outputs as [batch, members, outputs] in float32. A lone model is an ensemble of one."""
    return outputs.float() if outputs.dim() == 3 else outputs.float().unsqueeze(1)

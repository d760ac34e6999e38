"""The cross-entropy of each prediction, with label smoothing or as the focal loss."""

from torch import Tensor
from torch.nn import functional

from trainer.schema.task import SupervisedSpec


def cross_entropy(logits: Tensor, classes: Tensor, spec: SupervisedSpec) -> Tensor:
    """For `[predictions, classes]` and the number of each true class."""
    losses = functional.cross_entropy(
        logits, classes, reduction="none", label_smoothing=spec.label_smoothing
    )
    return focused(losses, spec.focal_gamma) if spec.loss == "focal" else losses


def focused(surprises: Tensor, gamma: float) -> Tensor:
    """The focal loss `-(1 - p)^gamma log p`, given `-log p`."""
    # Kept above 0, where a power below 1 has no finite gradient.
    return (-(-surprises).expm1()).clamp(min=1e-12).pow(gamma) * surprises

"""The cross-entropy of each prediction, with label smoothing or as the focal loss."""

from torch import Tensor
from torch.nn import functional

from trainer.schema.task.base import SupervisedSpec


def cross_entropy(
    logits: Tensor, classes: Tensor, spec: SupervisedSpec, class_weights: Tensor | None = None
) -> Tensor:
    """Compute the configured loss for `[predictions, classes]` and each true class's number."""
    if spec.label_smoothing:
        # Each class's share of the smoothed label has that class's weight, as in torch.
        return functional.cross_entropy(
            logits, classes, class_weights, reduction="none", label_smoothing=spec.label_smoothing
        )
    losses = functional.cross_entropy(logits, classes, reduction="none")
    losses = focal(losses, spec.focal_gamma) if spec.loss == "focal" else losses
    return losses if class_weights is None else losses * class_weights.index_select(0, classes)


def focal(cross_entropies: Tensor, gamma: float) -> Tensor:
    """Compute the focal loss `-(1 - p)^gamma log p`, given `-log p`."""
    # Kept above 0, where a power below 1 has no finite gradient.
    return (-(-cross_entropies).expm1()).clamp(min=1e-12).pow(gamma) * cross_entropies

"""What the convolutional models share: their input's layout, and their normalization."""

import math

import torch
from torch import Tensor, nn

from trainer.errors import refuse
from trainer.signature import ArrayInputs, ImageInputs, Signature

_MOST_COLOURS = 4
_GROUPS = 4


class Planes(nn.Module):
    """Lays an example out as channels × height × width, stored pixel by pixel.

    That order in memory spares oneDNN and cuDNN a conversion at every layer.
    """

    def __init__(self, signature: Signature, model: str) -> None:
        super().__init__()
        inputs, shape = signature.inputs, signature.inputs.shape
        if not isinstance(inputs, ImageInputs | ArrayInputs) or len(shape) not in (2, 3):
            raise refuse(
                "model.type",
                f"{model} needs images, or arrays with 2 or 3 axes an example, and these examples "
                f"have shape {list(shape)}. Leave model.type out for one that suits the data.",
            )
        self.colours_last = (
            isinstance(inputs, ArrayInputs)
            and len(shape) == 3
            and shape[2] <= _MOST_COLOURS < shape[0]
        )
        shape = (shape[2], *shape[:2]) if self.colours_last else shape
        self.channels, self.height, self.width = (1, *shape)[-3:]

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim == 3:
            inputs = inputs[:, None]
        elif self.colours_last:
            inputs = inputs.permute(0, 3, 1, 2)
        return inputs.to(memory_format=torch.channels_last)

    def halvings_to(self, side: int) -> int:
        """How often the longer side must be halved to be `side` or less."""
        return ((max(self.height, self.width) - 1) // side).bit_length()


class GroupNorm(nn.GroupNorm):
    """torch's group norm, which also works after a frozen layer."""

    def forward(self, input: Tensor) -> Tensor:
        # torch's channels-last backward crashes on the CPU if only the weights need a gradient.
        frozen = self.training and not input.requires_grad
        return super().forward(input.contiguous() if frozen else input)


def group_norm(channels: int) -> nn.GroupNorm:
    """A group norm with as many groups as suit these channels, up to four."""
    # A group of one channel would be erased where a single pixel is left.
    groups = math.gcd(channels, _GROUPS)
    return GroupNorm(groups if channels > groups else 1, channels)

"""From stored pixels to what a network takes."""

from torch import nn

from trainer.signature import ImageInputs


def take_images(model: nn.Module, images: ImageInputs) -> None:
    """Make `model` take pixels from 0 to 255, adding nothing to its `state_dict`."""
    raise NotImplementedError

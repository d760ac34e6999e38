"""Turns stored pixels into what a network takes."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from trainer.runtime.noise import random_integers
from trainer.signature import ImageInputs


def take_images(model: nn.Module, images: ImageInputs) -> None:
    """Make `model` take pixels from 0 to 255, adding nothing to its `state_dict`.

    Its own `forward` gets `(pixels / 255 - mean) / deviation`.
    """
    for name, values in {"pixel_mean": images.mean, "pixel_deviation": images.deviation}.items():
        model.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)
    model.register_forward_pre_hook(_PixelHook(images.crop, images.flip), with_kwargs=True)


@dataclass(frozen=True)
class _PixelHook:
    """Augments and standardizes the pictures among a model's arguments."""

    crop: int
    flip: bool

    def __call__(
        self, model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        if args:
            return (self._prepared(model, args[0]), *args[1:]), kwargs
        name = next(name for name, tensor in kwargs.items() if tensor.ndim == 4)
        return args, kwargs | {name: self._prepared(model, kwargs[name])}

    def _prepared(self, model: nn.Module, pixels: Tensor) -> Tensor:
        if model.training and (self.crop or self.flip):
            pixels = self._augmented(pixels)
        mean, deviation = cast(Tensor, model.pixel_mean), cast(Tensor, model.pixel_deviation)
        return (pixels.to(mean.dtype) / 255 - mean) / deviation

    def _augmented(self, pixels: Tensor) -> Tensor:
        """Shift and mirror each picture by its position's noise. Its edge fills what comes in."""
        height, width = pixels.shape[2:]
        down, right = (random_integers(2, 2 * self.crop + 1) - self.crop).split(1, dim=1)
        rows = (torch.arange(height, device=pixels.device) + down).clamp(0, height - 1)
        columns = (torch.arange(width, device=pixels.device) + right).clamp(0, width - 1)
        if self.flip:
            columns = torch.where(random_integers(1, 2) == 1, width - 1 - columns, columns)
        pixels = pixels.gather(2, rows[:, None, :, None].expand(pixels.shape))
        return pixels.gather(3, columns[:, None, None, :].expand(pixels.shape))

"""A U-Net: an encoder that halves the picture at each level, and a decoder that undoes that."""

from collections import OrderedDict
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.models.planes import Planes, group_norm
from trainer.schema.model.unet import UnetSpec
from trainer.signature import Advice, ArrayInputs, Signature

_LAST_SIDE = 8
_FIRST_CHANNELS, _ENOUGH_CHANNELS, _MOST_CHANNELS = 8, 32, 128
_BATCH_SIZE = 4
_FEWEST_STEPS_TO_HALVE = 125
_FEWEST_EPOCHS_TO_HALVE = 3
_HALVINGS = 5


def design(spec: UnetSpec, signature: Signature) -> dict[str, Any]:
    of_arrays = signature.task == "classification" and isinstance(signature.inputs, ArrayInputs)
    if signature.task != "segmentation" and not of_arrays:
        raise refuse(
            "model.type",
            "unet gives a class for each pixel, and this data has no masks. Leave model.type out "
            "for one that suits the data.",
        )
    levels = 1 + max(1, Planes(signature, "unet").halvings_to(_LAST_SIDE))
    # The first level is the dearest, but all classes must be told apart by its channels.
    fewest = min(_ENOUGH_CHANNELS, 2 << (signature.outputs - 1).bit_length())
    suited = [max(fewest, min(_MOST_CHANNELS, _FIRST_CHANNELS << at)) for at in range(levels)]
    return {"channels": suited if spec.channels == "auto" else spec.channels}


def build(spec: UnetSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    planes = Planes(signature, "unet")
    return UNet(planes, blueprint["channels"], spec.convolutions, signature.outputs)


def advise(spec: UnetSpec, signature: Signature) -> Advice:
    steps = -(-signature.examples // _BATCH_SIZE)
    half_life = max(_FEWEST_EPOCHS_TO_HALVE, -(-_FEWEST_STEPS_TO_HALVE // steps))
    schedule = {"type": "exponential", "warmup": 20, "every": f"{half_life}epochs", "gamma": 0.5}
    return Advice(
        {"batch_size": _BATCH_SIZE, "optimizer": {"lr": 3e-3}, "schedule": schedule},
        patience=half_life + 2,
        most_epochs=_HALVINGS * half_life,
        prefers_muon=True,
        annealing={"type": "wsd", "warmup": 20, "decay_fraction": 0.6},
    )


class UNet(nn.Module):
    """Gives `[examples, classes, height, width]` for pictures of any size."""

    def __init__(
        self, planes: Planes, channels: list[int], convolutions: int, classes: int
    ) -> None:
        super().__init__()
        fewer = max(1, convolutions - 1)
        self.planes = planes
        self.stem = _convolutions(planes.channels, channels[0], fewer)
        self.down = nn.ModuleList(_convolutions(*pair, convolutions) for pair in pairwise(channels))
        self.up = nn.ModuleList(UpBlock(deep, own, fewer) for own, deep in pairwise(channels))
        self.head = nn.Conv2d(channels[0], classes, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        features, skips = self.stem(self.planes(inputs)), []
        for block in self.down:
            skips.append(features)
            features = block(functional.max_pool2d(features, 2, ceil_mode=True))
        for block in reversed(self.up):
            features = block(features, skips.pop())
        logits: Tensor = self.head(features)
        return logits


class UpBlock(nn.Module):
    """Doubles the deeper level's features, and adds them to the encoder's.

    Joining the two, as the first U-Net did, would double the work of the next convolution.
    """

    def __init__(self, deep: int, channels: int, convolutions: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(deep, channels, 1, bias=False)
        # Without it, a deep level would hardly reach the outputs at first, and learn slowly.
        self.norm = group_norm(channels)
        self.layers = _convolutions(channels, channels, convolutions)

    def forward(self, deeper: Tensor, skip: Tensor) -> Tensor:
        doubled = functional.interpolate(self.norm(self.narrow(deeper)), scale_factor=2)
        features: Tensor = self.layers(skip + doubled[..., : skip.shape[2], : skip.shape[3]])
        return features


def _convolutions(before: int, channels: int, count: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, count + 1):
        layers[f"conv{number}"] = nn.Conv2d(before, channels, 3, padding=1, bias=False)
        layers[f"norm{number}"] = group_norm(channels)
        layers[f"activation{number}"] = nn.ReLU()
        before = channels
    return nn.Sequential(layers)

"""A plain convolutional network."""

from collections import OrderedDict
from typing import Any

from torch import nn

from trainer.models.planes import Planes, group_norm
from trainer.schema.model.cnn import CnnSpec
from trainer.signature import Signature

_LAST_SIDE = 4
_FEWEST_STAGES = 2


def design(spec: CnnSpec, signature: Signature) -> dict[str, Any]:
    stages = max(_FEWEST_STAGES, Planes(signature, "cnn").halvings_to(_LAST_SIDE))
    suited = [min(256, max(32, 16 * 2**stage)) for stage in range(stages)]
    return {"channels": suited if spec.channels == "auto" else spec.channels}


def build(spec: CnnSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    planes = Planes(signature, "cnn")
    layers: OrderedDict[str, nn.Module] = OrderedDict(planes=planes)
    before, height, width = planes.channels, planes.height, planes.width
    for number, channels in enumerate(blueprint["channels"], start=1):
        layers[f"stage{number}"] = _stage(before, channels, spec.convolutions if number > 1 else 1)
        before, height, width = channels, -(-height // 2), -(-width // 2)
    layers["flatten"] = nn.Flatten()
    layers["hidden"] = nn.Linear(before * height * width, spec.width)
    layers["activation"] = nn.ReLU()
    layers["dropout"] = nn.Dropout(spec.dropout)
    layers["head"] = nn.Linear(spec.width, signature.outputs)
    return nn.Sequential(layers)


def _stage(before: int, channels: int, convolutions: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, convolutions + 1):
        layers[f"conv{number}"] = nn.Conv2d(before, channels, 3, padding=1, bias=False)
        if number == convolutions:
            # Ahead of the norm and the activation, which then have a quarter of the work.
            layers["pool"] = nn.MaxPool2d(2, ceil_mode=True)
        layers[f"norm{number}"] = group_norm(channels)
        layers[f"activation{number}"] = nn.ReLU()
        before = channels
    return nn.Sequential(layers)

"""A residual network."""

from typing import Any

from torch import Tensor, nn

from trainer.models.planes import Planes, group_norm
from trainer.schema.model.resnet import ResnetSpec
from trainer.signature import Signature

_LONGEST_SMALL_SIDE = 64


def design(spec: ResnetSpec, signature: Signature) -> dict[str, Any]:
    large = Planes(signature, "resnet").halvings_to(_LONGEST_SMALL_SIDE) > 0
    suited = [2] * (4 if large else 3)
    return {"blocks": suited if spec.blocks == "auto" else spec.blocks, "large_stem": large}


def build(spec: ResnetSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    planes = Planes(signature, "resnet")
    kernel, stride = (7, 2) if blueprint["large_stem"] else (3, 1)
    model = nn.Sequential()
    model.add_module("planes", planes)
    model.add_module("conv1", _convolution(planes.channels, spec.width, kernel, stride))
    model.add_module("norm1", group_norm(spec.width))
    model.add_module("activation", nn.ReLU())
    if blueprint["large_stem"]:
        model.add_module("pool", nn.MaxPool2d(3, stride=2, padding=1))
    before = spec.width
    for stage, count in enumerate(blueprint["blocks"]):
        channels = spec.width * 2**stage
        rest = (ResidualBlock(channels, channels, 1) for _ in range(count - 1))
        first = ResidualBlock(before, channels, 2 if stage else 1)
        model.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
        before = channels
    model.add_module("average", nn.AdaptiveAvgPool2d(1))
    model.add_module("flatten", nn.Flatten())
    model.add_module("dropout", nn.Dropout(spec.dropout))
    model.add_module("fc", nn.Linear(before, signature.outputs))
    return model


class ResidualBlock(nn.Module):
    """Two convolutions, added to a shortcut."""

    pattern_alias = "Block"

    def __init__(self, before: int, channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _convolution(before, channels, 3, stride)
        self.norm1 = group_norm(channels)
        self.conv2 = _convolution(channels, channels, 3, 1)
        self.norm2 = group_norm(channels)
        # Each block starts as its shortcut, so a deep network starts as well as a shallow one.
        nn.init.zeros_(self.norm2.weight)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            projection = _convolution(before, channels, 1, stride)
            self.downsample = nn.Sequential(projection, group_norm(channels))

    def forward(self, inputs: Tensor) -> Tensor:
        change = self.norm2(self.conv2(self.norm1(self.conv1(inputs)).relu()))
        total: Tensor = self.downsample(inputs) + change
        return total.relu()


def _convolution(before: int, channels: int, kernel: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(before, channels, kernel, stride, padding=kernel // 2, bias=False)

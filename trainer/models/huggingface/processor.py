"""Finds out how a pretrained model's pictures were resized, cropped and scaled."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from trainer.hub import TIMM, model_config, reading

_KEY = "model.name"
_USUAL_TIMM_SHARE = 0.875
_CONVNEXT_STRETCHES_FROM = 384
_TRIED_SIDE = 32
_DECIMALS = 6


@dataclass(frozen=True)
class Processor:
    """What a model's files say about its pictures."""

    channels: int
    size: tuple[int, int] | None
    pixels: dict[str, Any] | None = None
    """The `mean` and `deviation` of values from 0 to 1, and `bgr` if blue comes first."""
    framing: dict[str, Any] = field(default_factory=dict)
    """The fields of the data's `Framing`."""


def read_processor(name: str) -> Processor:
    """Read a model's image processor, or for timm its config. Neither has to be there."""
    config = model_config(_KEY, name)
    with reading(_KEY, name, "image processor") as path:
        return _of_timm(config) if config.model_type == TIMM else _of_transformers(path, config)


def channels_of(config: Any) -> int:
    """The number of channels that a model takes."""
    if config.model_type == TIMM:
        return _of_timm(config).channels
    return int(getattr(config, "num_channels", 3))


def configured_size(config: Any) -> tuple[int, int] | None:
    """The height and width in a config. A processor's may differ, as for DINOv2."""
    size = getattr(getattr(config, "vision_config", config), "image_size", None)
    if not size:
        return None
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _of_timm(config: Any) -> Processor:
    settings = config.pretrained_cfg
    channels, height, width = settings["input_size"]
    channels = (config.model_args or {}).get("in_chans", channels)
    mode = settings.get("crop_mode") or "center"
    framing = {
        # timm's `border` pads a picture, so nothing of it is cut off.
        "share": 1.0
        if mode == "border"
        else min(1.0, settings.get("crop_pct") or _USUAL_TIMM_SHARE),
        "keeps_aspect": mode == "center",
        "resample": Image.Resampling[(settings.get("interpolation") or "bicubic").upper()],
        "rounds": True,
    }
    pixels = {"mean": [*settings["mean"]], "deviation": [*settings["std"]]}
    return Processor(channels, (height, width), pixels, framing)


def _of_transformers(path: str, config: Any) -> Processor:
    from transformers import AutoImageProcessor
    from transformers.utils import cached_file

    channels, optional = channels_of(config), {"_raise_exceptions_for_missing_entries": False}
    if cached_file(path, "preprocessor_config.json", **optional) is None:
        return Processor(channels, configured_size(config))
    # The other backend needs torchvision.
    processor = AutoImageProcessor.from_pretrained(path, trust_remote_code=False, backend="pil")
    size, pixels = _tried(processor, channels)
    if not (processor.do_resize or processor.do_center_crop):
        return Processor(channels, configured_size(config), pixels)
    resample = Image.Resampling.BILINEAR if processor.resample is None else processor.resample
    return Processor(channels, size, pixels, _crop(processor, size[0]) | {"resample": resample})


def _tried(processor: Any, channels: int) -> tuple[tuple[int, int], dict[str, Any]]:
    """Process flat pictures for the size and the scale, which each class has its own keys for."""
    flat = np.zeros((3, channels, _TRIED_SIDE, _TRIED_SIDE), np.uint8)
    flat[1], flat[2, 0] = 255, 255
    found = processor([*flat], input_data_format="channels_first", do_convert_rgb=False)
    values = np.array(found["pixel_values"], np.float64)
    height, width = values.shape[2:]
    black, white, red = values[:, :, height // 2, width // 2]
    bgr = red[0] == black[0]
    black, white = (black[::-1], white[::-1]) if bgr else (black, white)
    deviation = 1 / (white - black)
    pixels = {
        "mean": (-black * deviation).round(_DECIMALS).tolist(),
        "deviation": deviation.round(_DECIMALS).tolist(),
    }
    return (height, width), pixels | ({"bgr": True} if bgr else {})


def _crop(processor: Any, side: int) -> dict[str, Any]:
    """The share of a picture that the processor keeps, and whether it keeps the aspect."""
    if share := getattr(processor, "crop_pct", None):
        crops = processor.do_center_crop or side < _CONVNEXT_STRETCHES_FROM
        return {"share": min(1.0, share), "keeps_aspect": True} if crops else {}
    if not (processor.do_center_crop and processor.do_resize):
        return {}
    shortest = processor.size.get("shortest_edge")
    scaled = max(side, shortest or processor.size["height"])
    share = side / scaled
    # The scaled side is found again by rounding down.
    share = math.nextafter(share, 0) if side / share < scaled else share
    return {"share": share, "keeps_aspect": bool(shortest)}

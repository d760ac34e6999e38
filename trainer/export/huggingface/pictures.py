"""Writes an image processor that resizes, crops and scales pictures as the run did."""

from pathlib import Path
from typing import Any

from trainer.data.columns.image import ImagesFeatures
from trainer.data.formats.pictures.framing import Framing
from trainer.hub import TIMM
from trainer.models.huggingface.calling import size_taken
from trainer.models.huggingface.processor import channels_of
from trainer.rundir.files import write_json


def write_image_processor(
    folder: Path, features: ImagesFeatures, config: Any, blueprint: dict[str, Any]
) -> list[str]:
    """Write it, and return notes on where it cannot follow the run. timm's goes into `config`."""
    inputs, framing = features.inputs, features.framing or Framing()
    height, width = size = size_taken(config, inputs, blueprint)
    if height != width:
        framing = framing.model_copy(update={"keeps_aspect": False})
    channels = channels_of(config)
    pixels = blueprint.get("pixels") or {"mean": inputs.mean, "deviation": inputs.deviation}

    def per_channel(values: Any) -> list[float]:
        listed = [values] if isinstance(values, int | float) else list(values)
        return listed * (channels // len(listed))

    mean, deviation = per_channel(pixels["mean"]), per_channel(pixels["deviation"])
    if config.model_type == TIMM:
        kept = {k: v for k, v in config.pretrained_cfg.items() if not k.startswith("test_")}
        scale = {"input_size": [channels, *size], "mean": mean, "std": deviation}
        config.pretrained_cfg = kept | scale | _for_timm(framing)
    else:
        processor = _for_transformers(framing, height, width) | {
            "do_convert_rgb": channels == 3,
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": mean,
            "image_std": deviation,
        }
        if pixels.get("bgr"):
            processor |= {"image_processor_type": "MobileViTImageProcessor"}
        write_json(folder / "preprocessor_config.json", processor)
    notes = []
    if size != inputs.shape[1:]:
        notes.append(
            f"the run resized pictures to {inputs.shape[1]} × {inputs.shape[2]} and then to "
            f"{height} × {width}. The image processor resizes once, so its answers differ a little."
        )
    if inputs.shape[0] == 1:
        notes.append("the run saw pictures in grey. Convert coloured ones first.")
    return notes


def _for_timm(framing: Framing) -> dict[str, Any]:
    return {
        "interpolation": framing.resample.name.lower(),
        "crop_pct": framing.share,
        "crop_mode": "center" if framing.keeps_aspect else "squash",
    }


def _for_transformers(framing: Framing, height: int, width: int) -> dict[str, Any]:
    """The keys of a processor that suits any architecture: the model's own may do more."""
    scaled = {"height": framing.scaled_side(height), "width": framing.scaled_side(width)}
    crops = framing.keeps_aspect or framing.share < 1
    return {
        "image_processor_type": "BitImageProcessor" if crops else "ViTImageProcessor",
        "do_resize": True,
        "size": {"shortest_edge": scaled["height"]} if framing.keeps_aspect else scaled,
        "resample": int(framing.resample),
        "do_center_crop": crops,
        "crop_size": {"height": height, "width": width},
    }

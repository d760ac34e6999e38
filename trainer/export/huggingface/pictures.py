"""Writes an image processor that resizes and scales pictures as the run did."""

from pathlib import Path
from typing import Any

from PIL import Image

from trainer.rundir.files import write_json
from trainer.signature import ImageInputs


def write_image_processor(
    folder: Path, inputs: ImageInputs, config: Any, pixels: dict[str, Any] | None
) -> list[str]:
    """Write it, and return notes on where it cannot follow the run. `pixels` is the blueprint's."""
    size = getattr(config, "image_size", None) or inputs.shape[1:]
    height, width = (size, size) if isinstance(size, int) else size
    channels = getattr(config, "num_channels", 3)
    scale = pixels or {"mean": inputs.mean, "deviation": inputs.deviation}

    def per_channel(values: Any) -> list[float]:
        listed = [values] if isinstance(values, int | float) else list(values)
        return listed * (channels // len(listed))

    processor = {
        # The model's own may crop. This one only resizes, and suits any architecture.
        "image_processor_type": "ViTImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "size": {"height": height, "width": width},
        "resample": int(Image.Resampling.BILINEAR),
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": per_channel(scale["mean"]),
        "image_std": per_channel(scale["deviation"]),
    }
    write_json(folder / "preprocessor_config.json", processor)
    notes = []
    if (height, width) != inputs.shape[1:]:
        notes.append(
            f"the run resized pictures to {inputs.shape[1]} × {inputs.shape[2]} and then to "
            f"{height} × {width}. The image processor resizes once, so its answers differ a little."
        )
    if inputs.shape[0] == 1:
        notes.append("the run saw pictures in grey. Convert coloured ones first.")
    return notes

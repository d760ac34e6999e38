"""Numbers, pictures and text as TensorBoard's dashboards take them."""

import html
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from trainer.wording import printable

_LARGEST_SIDE = 128
_MARKDOWN = re.compile(r"[\\`*_\[\]#]|^[-+]|(?<=\d)\.(?= )")


def scalars(numbers: Mapping[str, Any], section: str = "") -> list[Summary.Value]:
    return [
        Summary.Value(tag=section + printable(name), simple_value=number)
        for name, number in numbers.items()
        if isinstance(number, int | float)
    ]


def histograms(by_name: Mapping[str, Mapping[str, Any]], section: str) -> list[Summary.Value]:
    return [
        Summary.Value(tag=section + name, histo=HistogramProto(**fields))
        for name, fields in by_name.items()
    ]


def picture(tag: str, pixels: NDArray[np.uint8]) -> Summary.Value:
    """Encode a picture of shape (channels, height, width)."""
    from PIL import Image

    image = Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    image.save(encoded := io.BytesIO(), "PNG")
    return Summary.Value(
        tag=tag,
        image=Summary.Image(
            height=image.height,
            width=image.width,
            colorspace=len(pixels),
            encoded_image_string=encoded.getvalue(),
        ),
    )


def verbatim(tag: str, text: str) -> Summary.Value:
    """Encode text as a code block."""
    return _markdown(tag, [], ["".join(f"    {line}\n" for line in text.splitlines())])


def table(tag: str, rows: Sequence[Sequence[str]]) -> Summary.Value:
    cells = [_plain(cell) for row in rows for cell in row]
    return _markdown(tag, [len(rows), len(rows[0])], cells)


def _plain(text: str) -> str:
    """Escape text: TensorBoard renders it as Markdown, which can fetch pictures and make links."""
    return _MARKDOWN.sub(r"\\\g<0>", html.escape(printable(text.strip()), quote=False))


def _markdown(tag: str, shape: Sequence[int], texts: Sequence[str]) -> Summary.Value:
    value = Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    for size in shape:
        value.tensor.tensor_shape.dim.add(size=size)
    value.tensor.string_val.extend(text.encode(errors="replace") for text in texts)
    return value

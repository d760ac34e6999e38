"""Turns classes of pixels into pictures: masks like the training masks, and overlays."""

import base64
import colorsys
import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainer.signature import PNG_URL, UNLABELLED, MaskStyle
from trainer.tasks.metrics.masks import Classes, outline

_SHOWN_SIDE = 240
_COLOURS = ("#00e676", "#ffd600", "#00b0ff", "#ff6d00", "#e040fb", "#18ffff", "#c6ff00", "#ff80ab")
_GOLDEN_TURN = 0.381966
_OPACITY = 0.35
_WRONG = (255, 23, 68)


def mask_url(classes: Classes, style: MaskStyle) -> str:
    """Encode a mask as a PNG in a data URL."""
    kind = np.uint16 if style.mode == "I;16" else np.uint8
    mask = Image.fromarray(np.array(style.pixels, kind)[classes])
    if style.mode == "P":
        # PNG keeps only as many bits as the palette needs.
        mask.putpalette(
            [*style.palette, *[0] * (3 * max(np.ravel(style.pixels)) + 3 - len(style.palette))]
        )
    return PNG_URL + _encoded(mask.convert("1") if style.mode == "1" else mask, "PNG")


def class_colours(classes: int, counted: Sequence[int]) -> list[str | None]:
    """A colour for each class that counts. The background is left clear."""

    def colour(place: int) -> str:
        if place < len(_COLOURS):
            return _COLOURS[place]
        channels = colorsys.hsv_to_rgb(place * _GOLDEN_TURN % 1, 0.8, 1 - place % 3 / 5)
        return "#" + bytes(round(255 * each) for each in channels).hex()

    return [colour(counted.index(at)) if at in counted else None for at in range(classes)]


def overlays(
    pixels: NDArray[np.uint8], true: Classes, predicted: Classes, colours: Sequence[str | None]
) -> dict[str, str]:
    """Draw a picture plain, under each of its masks, and with the errors, as JPEG in base64."""
    scale = _SHOWN_SIDE / max(true.shape)
    size = max(1, round(true.shape[1] * scale)), max(1, round(true.shape[0] * scale))
    plain = Image.fromarray(np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0))
    picture = np.asarray(plain.resize(size, Image.Resampling.BILINEAR))
    true, predicted = (
        np.asarray(Image.fromarray(each).resize(size, Image.Resampling.NEAREST))
        for each in (true, predicted)
    )
    errors = np.repeat(picture.mean(axis=2, keepdims=True) * 0.6, 3, axis=2)
    errors[(true != predicted) & (true != UNLABELLED)] = _WRONG
    views = {
        "picture": picture,
        "true": _tinted(picture, true, colours),
        "predicted": _tinted(picture, predicted, colours),
        "errors": errors.astype(np.uint8),
    }
    return {
        n: _encoded(Image.fromarray(v), "JPEG", quality=80, subsampling=0) for n, v in views.items()
    }


def _tinted(
    picture: NDArray[np.uint8], classes: Classes, colours: Sequence[str | None]
) -> NDArray[np.uint8]:
    tinted = picture.copy()
    for at in np.unique(classes):
        if at != UNLABELLED and (colour := colours[at]):
            region, tint = classes == at, np.array(list(bytes.fromhex(colour[1:])))
            tinted[region] = picture[region] * (1 - _OPACITY) + tint * _OPACITY
            tinted[outline(region)] = tint
    return tinted


def _encoded(picture: Image.Image, kind: str, **options: int) -> str:
    picture.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getbuffer()).decode()

"""Predicted masks as files in a folder, and as arrays."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainer.data.formats.pictures.mask_names import shared_start
from trainer.export.folder import creating_folder
from trainer.signature import PNG_URL
from trainer.tasks.base import Answers


def write_masks(output: Path, passes: Iterable[Answers], pictures: Sequence[str]) -> None:
    """Write a PNG for each picture, under its name, in a folder that is whole or absent."""
    urls = (url for answers in passes for url in answers["prediction"])
    with creating_folder(output) as folder:
        for name, url in zip(mask_names(pictures), urls, strict=True):
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_content(url))


def mask_names(pictures: Sequence[str]) -> list[str]:
    """The pictures' paths below the folder that they share, each ending in `.png`.

    `a.jpg` beside `a.png` gives `a.jpg.png` and `a.png.png`. No name leads out of the folder.
    """
    parts = [PurePosixPath(picture.replace("\\", "/")).parts for picture in pictures]
    shared = len(shared_start([each[:-1] for each in parts] or [()]))
    paths = [
        PurePosixPath(*("_" if part == ".." else part for part in each[shared:] if part.strip("/")))
        for each in parts
    ]
    owners = Counter(path.with_suffix("") for path in set(paths))
    return [f"{p if owners[p.with_suffix('')] > 1 else p.with_suffix('')}.png" for p in paths]


def mask_array(url: str) -> NDArray[Any]:
    """The pixels of a predicted mask, as Pillow reads those of the training masks."""
    return np.array(Image.open(io.BytesIO(_content(url)), formats=["PNG"]))


def _content(url: str) -> bytes:
    return base64.b64decode(url.removeprefix(PNG_URL))

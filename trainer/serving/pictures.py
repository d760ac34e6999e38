"""The pictures of a request, as files for the run's own reader."""

import base64
import binascii
import os
from pathlib import Path
from typing import Any

from trainer.data import Preprocessing
from trainer.data.formats.pictures.decode import PictureError, read_header
from trainer.errors import refuse
from trainer.wording import quoted


def picture_fields(fitted: Preprocessing) -> list[str]:
    """The fields of a row that hold a picture."""
    features = fitted.features
    if features.type == "images":
        return [features.column or "path"]
    encoders = features.encoders if features.type == "table" else []
    return [encoder.column for encoder in encoders if encoder.type == "image"]


def as_file(value: Any, row: int, field: str, folder: Path | None, scratch: Path) -> str:
    """Return the path of a cell's picture: one in `folder`, or its base64 saved in `scratch`.

    A client must not make the server read any other file.
    """
    place = f"row {row}, column {quoted(field)}"
    ways = "a picture's file in base64" + (", or a path in serve.folder" if folder else "")
    if not isinstance(value, str):
        raise refuse(place, f"Expected {ways}.")
    if (path := _inside(folder, value) if folder else None) is None:
        encoded = value.partition(",")[2] if value.startswith("data:") else value
        try:
            content = base64.b64decode("".join(encoded.split()), validate=True)
        except (binascii.Error, ValueError):
            raise refuse(place, f"Expected {ways}.") from None
        (path := scratch / f"{len(os.listdir(scratch))}.png").write_bytes(content)  # noqa: PTH208
    try:
        read_header(path)
    except PictureError as error:
        raise refuse(place, str(error)) from None
    return str(path)


def _inside(folder: Path, name: str) -> Path | None:
    if "\0" in name or not os.path.isfile(folder / name):  # noqa: PTH113 (Path's raises on a long name)
        return None
    path = (folder / name).resolve()
    return path if path.is_relative_to(folder.resolve()) else None

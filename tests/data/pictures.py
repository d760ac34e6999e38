"""Small sets of pictures, and preparing them."""

import gzip
import struct

import numpy as np
from PIL import Image

from trainer.data import prepare
from trainer.schema.data import ImagesSpec
from trainer.schema.task.base import LabelRequest

SHADES = {"dark": 40, "light": 210, "middle": 125}


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(path, **options)
    return path


def classes(folder, names=("dark", "light"), each=5, size=(8, 8), seed=0):
    random = np.random.default_rng(seed)
    for name in names:
        for number in range(each):
            pixels = SHADES.get(name, 0) + random.integers(0, 30, (*size, 3))
            save(folder / name / f"{number}.png", pixels.astype(np.uint8))
    return folder


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    content = header + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def prepared(path, task="auto", fitted=None, **options):
    return prepare(ImagesSpec(path=str(path), **options), LabelRequest(task), fitted)

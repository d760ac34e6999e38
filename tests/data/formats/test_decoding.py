"""One picture, however it was saved."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.pictures import save
from trainer.data.formats.pictures import decode
from trainer.data.formats.pictures.decode import PictureError, read_header
from trainer.data.formats.pictures.deep import WHOLE_RANGES

GREY = np.repeat(np.arange(0, 256, 17, dtype=np.uint8), 6).reshape(8, 12)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=2)


def read_pixels(path, shape):
    return decode.read_pixels(path, shape, WHOLE_RANGES)


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("a.png", Image.fromarray(GREY)),
        ("a.bmp", Image.fromarray(GREY)),
        ("a.gif", Image.fromarray(GREY)),
        ("a.png", Image.fromarray(GREY).convert("LA")),
        ("a.png", Image.fromarray(GREY).convert("RGB")),
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("a.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("a.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("a.tif", Image.fromarray(GREY.astype(np.float32) / 255)),
    ],
)
def test_grey_reads_the_same_in_every_form(tmp_path, name, picture):
    path = save(tmp_path / name, picture)
    assert np.array_equal(read_pixels(path, (1, 8, 12)), GREY[None])
    assert np.array_equal(read_pixels(path, (3, 8, 12)), [GREY] * 3)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "CMYK")]
)
def test_colour_reads_the_same_in_every_form(tmp_path, name, mode):
    picture = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    path = save(tmp_path / name, picture)
    assert read_header(path)[:3] == (3, 8, 12)
    assert np.array_equal(read_pixels(path, (3, 8, 12)), COLOUR.transpose(2, 0, 1))


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    path = save(tmp_path / "a.jpg", Image.new("RGB", (64, 64), (200, 30, 90)).convert("CMYK"))
    assert read_pixels(path, (3, 1, 1)).ravel().tolist() == pytest.approx([200, 30, 90], abs=3)


def test_what_is_transparent_is_grey_whatever_lies_under_it(tmp_path):
    pixels = np.array([[[9, 9, 9, 0], [0, 0, 0, 255], [255, 255, 255, 255]]], np.uint8)
    assert read_pixels(save(tmp_path / "a.png", pixels), (1, 1, 3)).ravel().tolist() == [
        128,
        0,
        255,
    ]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_picture_is_turned_upright(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a.{suffix}", np.rot90(GREY, turns), exif=exif, quality=100)
    assert read_header(path)[1:3] == GREY.shape
    assert np.abs(read_pixels(path, (1, 8, 12))[0] - GREY.astype(int)).max() <= 4


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_by_the_header(tmp_path, side):
    content = bytearray(save(tmp_path / "a.png", GREY).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(PictureError, match="80,000,000 pixels"):
        read_header(tmp_path / "a.png")

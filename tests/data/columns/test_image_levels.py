"""Pictures of more than 8 bits, and later pictures and arrays in another range."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.pictures import prepared, save
from tests.data.tables import content, read_inputs
from tests.launcher import train
from tests.support import summary
from trainer.data import Preprocessing, prepare, prepare_like, read_examples
from trainer.errors import InputError
from trainer.schema.data import ArraysSpec, ImagesSpec
from trainer.signature import INPUTS


def scenes(count, seed=0, channels=1):
    """From 0 to 1: stripes that run down and across in turn."""
    noise = np.random.default_rng(seed).random((count, 8, 8, channels))
    stripes = np.mgrid[:8, :8][np.arange(count) % 2, ..., None] // 2 % 2
    return 0.8 * stripes + 0.2 * noise


def write_png(path, samples, bits=16, transparent=None):
    """In the depths that Pillow does not write."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    height, width, channels = samples.shape
    digits = samples.astype(int).reshape(height, -1, 1) >> np.arange(bits)[::-1] & 1
    lines = b"".join(b"\0" + np.packbits(line.ravel()).tobytes() for line in digits)
    header = struct.pack(">IIBB3x", width, height, bits, [0, 4, 2, 6][channels - 1])
    mark = b"" if transparent is None else chunk(b"tRNS", np.array(transparent, ">u2").tobytes())
    parts = chunk(b"IHDR", header), mark, chunk(b"IDAT", zlib.compress(lines)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def write_tiff(path, samples, packed=False, meaning=2):
    body = samples.astype("<u2").tobytes()
    body = zlib.compress(body) if packed else body
    height, width, channels = samples.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 262: meaning, 273: 8}
    tags |= {277: channels, 278: height, 279: len(body)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory)


def write_ppm(path, samples):
    path.write_bytes(b"P6 8 8 65535\n" + samples.astype(">u2").tobytes())


def as_type(dtype):
    return lambda path, samples: save(path, samples[..., 0].astype(dtype))


def with_alpha(path, samples):
    write_png(path, np.dstack([samples, np.full((8, 8), 65_535)]))


def write_set(folder, pictures, write=write_png, suffix="png"):
    for at, samples in enumerate(pictures):
        (own := folder / "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        write(own / f"{'xy'[at % 2]}{at:02}.{suffix}", samples)
    return folder


def in_file_order(pictures):
    return np.concatenate([pictures[::2], pictures[1::2]]).transpose(0, 3, 1, 2)


def inputs_of(path, fitted, notices=None, **options):
    notices = [] if notices is None else notices
    return read_inputs(ImagesSpec(**options), path, "input", fitted, notices)[0]


FORMS = {
    "dim": (0, 120, 1, write_png, "png"),
    "12 bits": (0, 4095, 1, as_type(np.uint16), "tif"),
    "thermal": (29_000, 29_400, 1, as_type(np.uint16), "pgm"),
    "signed": (-1000, 3000, 1, as_type(np.int32), "tif"),
    "32 bits": (0, 10**7, 1, as_type(np.int32), "tif"),
    "floats to 255": (0, 255, 1, as_type(np.float32), "tif"),
    "small floats": (0, 0.001, 1, as_type(np.float32), "tif"),
    "floats about 0": (-1, 1, 1, as_type(np.float32), "tif"),
    "zero is white": (65_535, 65_300, 1, lambda *each: write_tiff(*each, meaning=0), "tif"),
    "grey and alpha": (0, 120, 1, with_alpha, "png"),
    "colour": (0, 120, 3, write_png, "png"),
    "colour and alpha": (0, 1000, 3, with_alpha, "png"),
    "colour TIFF": (0, 1000, 3, write_tiff, "tif"),
    "packed colour TIFF": (0, 1000, 3, lambda *each: write_tiff(*each, packed=True), "tif"),
    "colour PPM": (0, 1000, 3, write_ppm, "ppm"),
}


@pytest.mark.parametrize("form", FORMS)
def test_deep_pictures_are_scaled_by_the_training_range(tmp_path, form):
    black, white, channels, write, suffix = FORMS[form]
    pictures = scenes(10, channels=channels)
    write_set(tmp_path, black + (white - black) * pictures, write, suffix)
    dataset = prepared(tmp_path, valid=0.0, channels=channels)
    pixels = dataset.train.arrays[INPUTS]
    assert np.ptp(pixels) > 127
    assert np.corrcoef(pixels.ravel(), in_file_order(pictures).ravel())[0, 1] > 0.9999
    saved = Preprocessing.parse(dataset.preprocessing.model_dump_json(), "saved")
    assert np.array_equal(inputs_of(tmp_path, saved), pixels)
    assert np.array_equal(inputs_of(tmp_path / f"a/x00.{suffix}", saved), pixels[:1])


@pytest.mark.parametrize(("far", "dtype"), [(65_535, np.uint16), (-9999, np.float32)])
def test_hot_pixels_and_codes_do_not_erase_the_rest(tmp_path, far, dtype):
    pictures = 120 * scenes(10)
    pictures[:, :2] = far
    pixels = prepared(write_set(tmp_path, pictures, as_type(dtype), "tif")).train.arrays[INPUTS]
    assert np.ptp(pixels[:, :, 2:]) > 200


def test_a_dark_16_bit_picture_among_8_bit_ones_reads_as_its_8_bit_form(tmp_path):
    pictures = (60 * scenes(10)).round()
    plain = prepared(write_set(tmp_path, pictures, as_type(np.uint8)))
    write_png(tmp_path / "a/x00.png", 257 * pictures[0])
    assert prepared(tmp_path).preprocessing.digests == plain.preprocessing.digests


def test_what_is_marked_transparent_is_grey_at_every_depth(tmp_path):
    fitted = prepared(
        write_set(tmp_path / "set", 255 * scenes(10), as_type(np.uint8))
    ).preprocessing
    thirds = np.tile([0, 1, 2, 3], 16).reshape(8, 8, 1)
    (new := tmp_path / "new").mkdir()
    for bits, channels in [(2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)]:
        white = 2**bits - 1
        samples = (thirds * white // 3).repeat(channels, axis=2)
        write_png(new / f"{bits}-{channels}.png", samples, bits, [white] * channels)
    save(new / "nan.tif", np.where(thirds == 3, np.nan, thirds / 3)[..., 0].astype(np.float32))
    assert inputs_of(new, fitted)[:, 0, 0, :4].tolist() == [[0, 85, 170, 128]] * 7


@pytest.mark.parametrize(
    ("trained", "later", "count"),
    [(255, 4095, 1), (255, 120.5, 1), (4095, 65_535, 1), (4095, 8000, 1), (255, 15, 6)],
)
def test_later_pictures_in_another_range_are_refused(tmp_path, trained, later, count):
    for name, white, pictures in [("set", trained, scenes(10)), ("new", later, scenes(count, 1))]:
        write = as_type(np.uint8 if white in (15, 255) else np.uint16)
        write_set(tmp_path / name, white * pictures, write)
    fitted, notices = prepared(tmp_path / "set").preprocessing, []
    for attempt in (
        lambda: inputs_of(tmp_path / "new", fitted),
        lambda: read_examples(ImagesSpec(), tmp_path / "new", "input", fitted, []),
        lambda: prepared(tmp_path / "set", test=str(tmp_path / "new")),
    ):
        with pytest.raises(InputError, match=r"(?s)new: The .*data\.allow_drift=true"):
            attempt()
    assert len(inputs_of(tmp_path / "new", fitted, notices, allow_drift=True)) == count
    assert len(notices) == 1


def test_one_dark_photograph_is_no_drift(tmp_path):
    fitted = prepared(
        write_set(tmp_path / "set", 255 * scenes(10), as_type(np.uint8))
    ).preprocessing
    night = save(tmp_path / "night.png", Image.fromarray((12 * scenes(1)[0, ..., 0]).astype("u1")))
    assert inputs_of(night, fitted).max() == 11


def test_dim_pictures_are_learnt(tmp_path):
    write_set(tmp_path / "dim", 120 * scenes(20))
    train("data.path=dim", "epochs=5", "batch_size=4", "run_dir=run", cwd=tmp_path)
    assert "from 0 (black) to 127 (white)" in str(prepared(tmp_path / "dim").describe())
    assert summary(tmp_path / "run")["metrics"]["valid/accuracy"] == 1


def save_arrays(path, x):
    np.savez(path, x=x, y=np.arange(len(x)) % 2)
    return path


def with_column(x, factor, offset=0):
    x = x.copy()
    x[..., 1] = x[..., 1] * factor + offset
    return x


def sensors(draw, *shape):
    return draw.normal([1000, 20, 0], [10, 4, 1], (*shape, 3))


OTHER_RANGES = {
    "bytes to unit": lambda draw: ((255 * scenes(60)).astype(np.uint8), scenes(20, 1)),
    "unit to bytes": lambda draw: (scenes(60), (255 * scenes(20, 1)).astype(np.uint8)),
    "one example": lambda draw: (255 * scenes(60), scenes(1, 1)),
    "flat": lambda draw: (255 * scenes(60).reshape(60, -1), scenes(1, 1).reshape(1, -1)),
    "centred": lambda draw: (scenes(60), 2 * scenes(20, 1) - 1),
    "binary": lambda draw: (scenes(60) > 0.5, 255 * (scenes(20, 1) > 0.5)),
    "sound": lambda draw: (draw.normal(0, 5000, (60, 3000)), draw.normal(0, 0.15, (3, 3000))),
    "kelvin": lambda draw: (sensors(draw, 60), with_column(sensors(draw, 20), 1, 273)),
    "a sensor": lambda draw: (sensors(draw, 60, 50), with_column(sensors(draw, 2, 50), 0.001)),
}


@pytest.mark.parametrize("name", OTHER_RANGES)
def test_later_arrays_in_another_range_are_refused(tmp_path, name):
    trained, later = OTHER_RANGES[name](np.random.default_rng(0))
    path, new = save_arrays(tmp_path / "a.npz", trained), save_arrays(tmp_path / "b.npz", later)
    spec = ArraysSpec(path=str(path), normalize="last_axis" if name == "a sensor" else True)
    fitted = prepare(spec).preprocessing
    for attempt in (
        lambda: read_inputs(spec, new, "input", fitted, []),
        lambda: read_examples(spec, new, "input", fitted, []),
        lambda: prepare(spec.model_copy(update={"valid": str(new)})),
    ):
        with pytest.raises(InputError, match=r"(?s)b\.npz.*data\.allow_drift=true"):
            attempt()
    notices = []
    read_inputs(ArraysSpec(allow_drift=True), new, "input", fitted, notices)
    assert "another unit or range" in notices[0]


ALIKE = {
    "normal": lambda draw, shape: draw.normal(size=shape),
    "heavy tails": lambda draw, shape: draw.lognormal(0, 2, shape),
    "sparse counts": lambda draw, shape: draw.poisson(0.1, shape),
    "bytes": lambda draw, shape: draw.integers(256, size=shape),
    "codes": lambda draw, shape: np.where(draw.random(shape) < 0.2, -9999, draw.random(shape)),
    "gaps": lambda draw, shape: np.where(draw.random(shape) < 0.5, np.nan, draw.random(shape)),
}


@pytest.mark.parametrize("shape", [(), (6,), (200,), (4, 3), (30, 30)])
@pytest.mark.parametrize("name", ALIKE)
def test_later_arrays_of_the_same_kind_pass(tmp_path, name, shape):
    draw = np.random.default_rng(0)
    spec = ArraysSpec(path=str(save_arrays(tmp_path / "a.npz", ALIKE[name](draw, (200, *shape)))))
    fitted = prepare(spec).preprocessing
    for count in (1, 2, 6, 12, 50):
        new = save_arrays(tmp_path / "b.npz", ALIKE[name](draw, (count, *shape)))
        assert len(read_inputs(spec, new, "input", fitted, [])[0]) == count


def test_later_labels_in_another_unit_are_refused(tmp_path):
    x, y = scenes(60), np.random.default_rng(0).uniform(1.5, 2, 60)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    np.savez(new := tmp_path / "b.npz", x=x, y=100 * y)
    spec = ArraysSpec(path=str(tmp_path / "a.npz"))
    with pytest.raises(InputError, match="The labels of"):
        read_examples(spec, new, "input", prepare(spec).preprocessing, [])
    with pytest.raises(InputError, match="The labels of"):
        prepare(spec.model_copy(update={"test": str(new)}))


@pytest.mark.parametrize(
    ("shape", "far", "every"),
    [((3,), -9999, 20), ((3,), -999, 2), ((3,), 9999, 5), ((), 1e12, 400), ((5, 3), -9999, 20)],
)
def test_far_values_do_not_flatten_the_rest_of_an_array(tmp_path, shape, far, every):
    x = np.random.default_rng(0).normal(size=(400, *shape))
    x[::every] = far
    spec = ArraysSpec(path=str(save_arrays(tmp_path / "a.npz", x)), valid=0.0)
    dataset = prepare(spec)
    usual = dataset.train.arrays[INPUTS].reshape(x.shape)[x != far]
    assert usual.std() > 0.2
    assert np.corrcoef(usual, x[x != far])[0, 1] > 0.95
    saved = Preprocessing.parse(dataset.preprocessing.model_dump_json(), "saved")
    assert content(prepare(spec, fitted=saved).train) == content(dataset.train)


def test_a_warm_start_on_photographs_still_scales_dim_pictures(tmp_path):
    earlier = prepared(write_set(tmp_path / "old", 255 * scenes(10), as_type(np.uint8)))
    spec = ImagesSpec(path=str(write_set(tmp_path / "dim", 120 * scenes(10))))
    dataset = prepare(spec)
    again = prepare_like(earlier.preprocessing, spec, dataset)
    assert np.array_equal(again.train.arrays[INPUTS], dataset.train.arrays[INPUTS])


def test_a_warm_start_refuses_arrays_in_another_range(tmp_path):
    spec = ArraysSpec(path=str(save_arrays(tmp_path / "a.npz", 255 * scenes(30))))
    earlier = prepare(spec).preprocessing
    save_arrays(tmp_path / "a.npz", scenes(30))
    with pytest.raises(InputError, match="another unit or range"):
        prepare_like(earlier, spec, prepare(spec))


def test_a_code_that_only_later_arrays_have_is_a_missing_value(tmp_path):
    x = sensors(np.random.default_rng(0), 60)
    spec = ArraysSpec(path=str(save_arrays(tmp_path / "a.npz", x)))
    x[0, 1] = -9999
    new = save_arrays(tmp_path / "b.npz", x)
    assert read_inputs(spec, new, "input", prepare(spec).preprocessing, [])[0][0, 1] == 0

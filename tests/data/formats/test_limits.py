"""A small file that stands for too much is refused with the limit, before it is built."""

import gzip
import io
import resource
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import csv, parquet

from tests.data.tables import refusal, write
from trainer.data import memory, prepare
from trainer.data.formats.tables import table_file
from trainer.errors import InputError
from trainer.schema.data import ArraysSpec, ImagesSpec, TableSpec, TextSpec

MIB = 2**20


def packed(head, unit, mebibytes, tail=b""):
    """A gzip may be several, end to end, so the block is packed only once."""
    first, block, last = (gzip.compress(part) for part in (head, unit * (MIB // len(unit)), tail))
    return first + block * mebibytes + last


def one_text_in_every_row(nested=False):
    texts = pa.DictionaryArray.from_arrays(np.zeros(200_000, np.int32), ["a" * 100_000])
    if nested:
        texts = pa.ListArray.from_arrays(np.arange(200_001, dtype=np.int32), texts)
    file = io.BytesIO()
    parquet.write_table(pa.table({"kind": texts}), file, store_schema=False)
    return file.getvalue()


@pytest.fixture
def free(monkeypatch):
    """Sets the machine's free memory, in MiB."""

    def set_to(mebibytes):
        state = SimpleNamespace(available=mebibytes * MIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: state)

    return set_to


OVERSIZED = {
    "a repeated text": (one_text_in_every_row, "1,073,741,824 bytes"),
    "a repeated text in lists": (lambda: one_text_in_every_row(True), "1,073,741,824 bytes"),
    "a line of commas": (lambda: packed(b"", b",", 65), "67,108,864 bytes"),
    "a header of commas": (lambda: packed(b"", b",", 5), "4,194,304 bytes"),
    "a line of JSON": (lambda: packed(b'{"kind":[', b"1,", 65, b"1]}"), "67,108,864 bytes"),
    "short rows": (lambda: packed(b"a,kind\n", b"1,p\n", 1), "1,000 rows"),
    "short lines of JSON": (lambda: packed(b"", b'{"kind":1}\n', 1), "1,000 rows"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_table_is_refused_with_its_limit(tmp_path, monkeypatch, name):
    content, limit = OVERSIZED[name]
    if "rows" in limit:
        monkeypatch.setattr(table_file, "MAX_ROWS", 1000)
    (reason,) = refusal(tmp_path, content()).values()
    assert f"more than {limit}, the limit" in reason


TOO_MUCH = {
    "rows": lambda: packed(b"a,kind\n", b"1,p\n", 8),
    "bytes": lambda: packed(b"a,kind\n", b"a" * 1000 + b",p\n", 40),
    "json lines": lambda: packed(b"", b'{"kind":1}\n', 16),
    "json list": lambda: packed(b"[", b'{"kind":1},', 16, b"{}]"),
    "json values": lambda: packed(b'{"kind":[', b"[],", 4, b"1]}"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_table_within_the_limits_must_fit_in_memory(tmp_path, free, name):
    free(64)
    reason = refusal(tmp_path, TOO_MUCH[name]())["data.path"]
    assert "the machine's free memory leaves 64 MiB" in reason


def test_texts_must_fit_in_memory(tmp_path, free):
    free(16)
    book = write(tmp_path, packed(b"", b"some words\n", 5), "book.txt")
    texts = ["a " * 2000, *(f"text {at}" for at in range(3000))]
    table = write(tmp_path, {"text": texts * 2, "kind": ["p", "q"] * len(texts)})
    for spec in (
        TextSpec(path=str(book)),
        TextSpec(path=str(table), label="kind", context=2000, valid=0.0),
    ):
        with pytest.raises(InputError, match="free memory leaves 16 MiB"):
            prepare(spec)


def test_what_is_known_of_an_arrays_examples_must_fit_in_memory(tmp_path, free):
    free(64)
    np.savez_compressed(tmp_path / "a.npz", **dict.fromkeys("xy", np.zeros(MIB, np.uint8)))
    with pytest.raises(InputError, match=r"1,048,576 examples .* free memory leaves 64 MiB"):
        prepare(ArraysSpec(path=str(tmp_path / "a.npz")))


def test_a_picture_must_fit_in_memory(tmp_path, free):
    free(64)
    for shade, name in enumerate(("dark", "light")):
        (tmp_path / name).mkdir()
        Image.new("1", (3000, 3000), shade).save(tmp_path / name / "0.png")
    with pytest.raises(InputError, match=r"0\.png: .* free memory leaves 64 MiB"):
        prepare(ImagesSpec(path=str(tmp_path), valid=0.0))


def test_a_text_is_not_copied_for_each_step_of_its_preparation(tmp_path):
    line = "some words \N{GRINNING FACE}\n".encode()
    spec = TextSpec(path=str(write(tmp_path, line * (8 * MIB // len(line)), "book.txt")))
    fitted = prepare(spec).preprocessing
    tracemalloc.start()
    try:
        prepare(spec, fitted=fitted)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The tokens are mapped, and so not traced.
    assert peak < 4 * 8 * MIB


def test_the_limit_of_a_cgroup_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    (tmp_path / "memory").mkdir()
    for limit, held in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):
        (tmp_path / limit).write_text(f"{50 * MIB}\n")
        (tmp_path / limit).with_name("memory.stat").write_text(f"{held} {20 * MIB}\nfile 9999\n")
    if not Path("/proc/self/cgroup").read_text():
        pytest.skip("needs cgroups")
    with pytest.raises(InputError, match="the cgroup's memory limit leaves 30 MiB"):
        prepare(TableSpec(path=str(write(tmp_path, TOO_MUCH["rows"]())), label="kind"))


def test_a_ulimit_counts(tmp_path, monkeypatch):
    limit = psutil.Process().memory_info().rss + 64 * MIB
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert "the limit of ulimit" in refusal(tmp_path, TOO_MUCH["rows"]())["data.path"]


def test_a_failed_allocation_is_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "read_csv", lambda *_: np.empty(2**60, np.uint8))
    assert "needs more memory than" in refusal(tmp_path, "a,kind\n1,p\n")["data.path"]

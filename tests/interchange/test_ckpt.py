"""Reading and writing MindSpore's formats."""

import json
import os
import random
import subprocess
import time
import tracemalloc
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.interchange.ckpt_bytes import (
    encrypted,
    entry,
    floats,
    sized,
    trailer,
    with_crc,
)
from tests.support import shared
from trainer.checkpoint.inputs import DamagedSource, KeyFile
from trainer.errors import InputError
from trainer.interchange.mindspore import format
from trainer.interchange.mindspore.entries import MAX_ENTRIES
from trainer.interchange.mindspore.writer import write_ckpt
from trainer.interchange.sources import open_source

W = entry("w", [3], "Float32", floats(0, 1, 2))
SAMPLE = (
    W
    + entry("sliced", [2, 2], "Float32", floats(1))
    + entry("sliced", [2, 2], "Float32", floats(2, 3, 4))
    + entry("flags", [2], "Bool", b"\0\1", packed=True)
    + entry("note", [0], "str", "é🙂".encode("utf-32-le"))
)
KEY = bytes(range(100, 132))


def exactly(tensors):
    """Compares bits, so NaN equals NaN and the two zeros differ."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist())
        for name, tensor in tensors.items()
    }


def random_tensors(rng):
    tensors = {}
    for name, dtype in format.DTYPES.items():
        shape = torch.Size(rng.randint(1, 4) for _ in range(rng.randint(0, 4)))
        top = 2 if dtype is torch.bool else 256
        raw = bytearray(rng.randrange(top) for _ in range(shape.numel() * dtype.itemsize))
        tensors[f"层.{name}"] = torch.frombuffer(raw, dtype=dtype).view(shape)
    return tensors


@pytest.fixture
def read(tmp_path):
    def read(content, key=None):
        (tmp_path / "file").write_bytes(content)
        if key is not None:
            (tmp_path / "key").write_bytes(key)
        key_file = KeyFile(key and str(tmp_path / "key"), "checkpoint.key_file")
        return open_source(tmp_path / "file", key_file)

    return read


def test_files_that_mindspore_wrote_read_to_their_expected_bytes(read):
    folder = shared("mindspore/checkpoints")
    cases = json.loads((folder / "index.json").read_text())
    assert cases
    for case in cases:
        key = (folder / case["key_file"]).read_bytes() if case["key_file"] else None
        source = read((folder / case["file"]).read_bytes(), key)
        assert exactly(source.tensors) == exactly(load_file(folder / case["expected"])), case
        with safe_open(folder / case["expected"], "pt") as expected:
            assert source.metadata == (expected.metadata() or {}), case
        assert ("CRC matches" in source.checked) == case["crc"]


def test_the_writer_gives_the_documented_bytes(tmp_path):
    with (tmp_path / "w.ckpt").open("wb") as file:
        write_ckpt(file, {"w": torch.arange(3.0)}, {})
    message = "0a1e 0a0177 1219 0803 1207466c6f61743332 1a0c 00000000 0000803f 00000040"
    assert (tmp_path / "w.ckpt").read_bytes() == with_crc(bytes.fromhex(message))


@pytest.mark.parametrize("seed", range(5))
def test_what_is_written_reads_back(read, tmp_path, seed):
    rng = random.Random(seed)
    tensors, strings = random_tensors(rng), {"note": "naïve 🙂", "empty": ""}
    tensors["transposed"] = torch.arange(6.0).view(2, 3).T
    with (tmp_path / "out").open("wb") as file:
        write_ckpt(file, tensors, strings, slice_bytes=rng.choice([3, 64, 2**29]))
    source = read((tmp_path / "out").read_bytes())
    assert exactly(source.tensors) == exactly(tensors)
    assert source.metadata == strings


def test_the_writer_refuses_what_mindspore_would_misread(tmp_path):
    tensors = {"z": torch.ones(1, dtype=torch.cfloat), "none": torch.ones(0), "a": torch.ones(1)}
    with (tmp_path / "out").open("wb") as file, pytest.raises(InputError) as error:
        write_ckpt(file, tensors, {"a": "text"})
    assert [problem.subject for problem in error.value.problems] == ["z", "none", "a"]


def test_old_scalars_and_empty_tensors(read):
    old, empty = entry("old", [0], "Float32", floats(7)), entry("empty", [0, 3], "Int8", b"")
    tensors = read(old + empty).tensors
    assert tensors["old"].tolist() == 7
    assert tensors["empty"].shape == (0, 3)


def test_a_tensor_may_end_like_a_trailer(read):
    assert bytes(read(entry("t", [17], "UInt8", trailer(5))).tensors["t"].tolist()) == trailer(5)


@pytest.mark.parametrize("cipher", ["AES-GCM", "AES-CBC"])
@pytest.mark.parametrize("length", [16, 24, 32])
def test_every_key_length_raw_or_hex(read, cipher, length):
    key = KEY[:length]
    for stored in (key, key + b"\n", key.hex().encode(), key.hex().upper().encode() + b"\r\n"):
        source = read(encrypted(SAMPLE, cipher, key), stored)
        assert source.tensors["sliced"].tolist() == [[1, 2], [3, 4]]
        assert source.metadata == {"note": "é🙂"}


@pytest.mark.parametrize("cipher", ["AES-GCM", "AES-CBC"])
def test_a_raw_key_that_looks_like_hex(read, cipher):
    key = b"0123456789abcdef" * 2
    assert read(encrypted(W, cipher, key), key).tensors["w"].tolist() == [0, 1, 2]


def test_the_file_that_mindspore_writes_with_a_key_and_a_crc(read):
    assert read(encrypted(W, "AES-GCM", KEY) + trailer(0), KEY).tensors["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("cipher", ["AES-GCM", "AES-CBC"])
def test_a_wrong_or_missing_key_is_not_called_damage(read, cipher):
    rng = random.Random(0)
    # Enough wrong keys that some pass CBC's padding check.
    for key in [None, b"short", *(rng.randbytes(32) for _ in range(600))]:
        with pytest.raises(InputError) as error:
            read(encrypted(W, cipher, KEY), key)
        assert not isinstance(error.value, DamagedSource)
        assert error.value.problems[0].subject == "checkpoint.key_file"


def test_a_later_gcm_block_that_fails_is_damage(read):
    with pytest.raises(DamagedSource, match="block 2 does not decrypt"):
        read(encrypted(W, "AES-GCM", KEY, block_bytes=20)[:-1] + b"?", KEY)


REFUSED = {
    "SM4-CBC": b"\xda\x5e\x3a\x7f" + bytes(60),
    "table is a map tensor": sized(1, sized(1, b"table") + sized(3, b"")),
    'q has the type "Int4"': entry("q", [2], "Int4", b"ab"),
    'has the type "Complex64"': entry("c", [1], "Complex64", bytes(8)),
    "w has 8 bytes, but Float32 of shape": entry("w", [3], "Float32", floats(0, 1)),
    "w has 24 bytes": W + W,
    "w is stored twice": W + entry("b", [], "Int8", b"a") + W,
    "slices of w differ": W + entry("w", [3], "Int32", b""),
    "impossible shape": entry("w", [-1], "Int8", b"a"),
    "negative or impossible": entry("w", [0, 2**62, 2**62], "Int8", b""),
    "needs 1,099,511,627,776": entry("w", [2**40], "Int8", b"a"),
    "more than 16 dimensions": entry("w", [1] * 1000, "Int8", b"a", packed=True),
    "neither 0 nor 1": entry("w", [1], "Bool", b"\2"),
    "not UTF-32": entry("s", [0], "str", b"abc"),
    "cut short": W[:-1],
    "CRC does not match": W + trailer(zlib.crc32(W) ^ 1),
    r"\\u001b\[2J has": entry("\x1b[2J", [2], "Int8", b"a"),
    "empty": b"",
    "is a pickle": b"\x80\x02}q\x00.",
    "is not a": b"step,loss\n1,0.5\n",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals_give_the_reason(read, reason):
    with pytest.raises(InputError, match=reason):
        read(REFUSED[reason], KEY)


def test_torch_and_lightning_files_are_refused_as_pickles(read, tmp_path):
    for zipped in (True, False):
        state = {"state_dict": {"w": torch.ones(1)}}
        torch.save(state, tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(InputError, match="pickle"):
            read((tmp_path / "last.ckpt").read_bytes())


@pytest.mark.parametrize("first_byte", [0x0A, 0x80])
def test_safetensors_is_known_whatever_its_first_byte(read, first_byte):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    size = 0x200 + first_byte
    assert read(size.to_bytes(8, "little") + header.ljust(size) + b"\7").tensors["w"].item() == 7


def test_the_crc_of_mindspores_safetensors_is_checked(read, tmp_path):
    # MindSpore 2.7.0 stored this sum for these tensors.
    tensors = {"z": torch.arange(4.0), "b": torch.arange(4.0), "a": torch.tensor(3)}
    save_file(tensors, tmp_path / "ms", {"format": "ms", "crc_num": "509519192"})
    content = (tmp_path / "ms").read_bytes()
    assert "CRC matches" in read(content).checked
    with pytest.raises(DamagedSource, match="crc_num"):
        read(content[:-1] + b"\0")
    save_file(
        tensors | {"a": torch.tensor(2**62)}, tmp_path / "ms", {"format": "ms", "crc_num": "1"}
    )
    with pytest.raises(InputError, match="too large"):
        read((tmp_path / "ms").read_bytes())


@pytest.mark.parametrize("content", [with_crc(SAMPLE), encrypted(SAMPLE, "AES-GCM", KEY)])
def test_no_flipped_bit_changes_what_a_checked_file_reads_to(read, content):
    expected = exactly(read(content, KEY).tensors)
    unnoticed = 0
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        try:
            source = read(damaged, KEY)
        except InputError:
            continue
        assert exactly(source.tensors) == expected
        unnoticed += 1
    # Four bytes of each GCM block's IV are not used.
    assert unnoticed == 4 * content.count(b"\xd8\x5e\x3a\x7f")


def mutate(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 1, 4, len(data)])
        huge = b"\xff" * rng.randint(1, 9) + b"\x7f"
        data[start:end] = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), huge, data[:end]])
    return bytes(data)


def test_fuzzing_ends_only_in_clear_errors(read, tmp_path):
    rng = random.Random(1)
    save_file({"w": torch.ones(2, 3)}, tmp_path / "seed", {"format": "ms"})
    seeds = [SAMPLE, with_crc(SAMPLE), (tmp_path / "seed").read_bytes()]
    seeds += [encrypted(SAMPLE, cipher, KEY) for cipher in ("AES-GCM", "AES-CBC")]
    rounds = int(os.environ.get("FUZZ_ROUNDS", 2000))
    refused = 0
    for _ in range(rounds):
        content = mutate(rng.choice(seeds), rng)
        if rng.random() < 0.2:  # Past the checks, so that the parser meets it.
            content = rng.choice([with_crc(content), encrypted(content, "AES-GCM", KEY)])
        try:
            source = read(content, KEY)
        except InputError as error:
            assert str(error).replace("\n", "").isprintable()
            refused += 1
        else:
            assert sum(tensor.nbytes for tensor in source.tensors.values()) <= len(content)
    assert rounds / 2 < refused < rounds


BOMBS = {
    "a huge length": b"\x0a" + b"\xff" * 8 + b"\x7f" + bytes(2**22),
    "huge dims": entry("w", [2**27, 2**27], "Float64", b""),
    "endless dims": sized(1, sized(1, b"w") + sized(2, sized(1, b"\1" * 2**22))),
    "endless fields": sized(1, sized(1, b"w") + sized(2, b"\x0a\0" * 2**21)),
    "endless entries": b"\x0a\0" * 2**21,
    "a huge block": b"\xd9\x5e\x3a\x7f\xff\xff\xff\xff\x10\0\0\0" + bytes(16) + b"\xe7\xff\xff\xff",
}


@pytest.mark.parametrize("bomb", BOMBS)
@pytest.mark.usefixtures("no_garbage_collection")
def test_sizes_in_the_file_cost_neither_time_nor_memory(read, bomb):
    tracemalloc.start()
    started = time.process_time()
    try:
        with pytest.raises(DamagedSource):
            read(BOMBS[bomb], KEY)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert time.process_time() - started < 1
    assert peak < 2**20


def test_too_many_entries(read):
    with pytest.raises(InputError, match="more than 200,000 entries"):
        read(entry("w", [1], "Int8", b"") * (MAX_ENTRIES + 1))


LOAD_IN_MINDSPORE = """
import json, sys
import mindspore

def plain(value):
    if isinstance(value, str):
        return value
    return [str(value.dtype), list(value.shape), value.asnumpy().tobytes().hex()]

for crc_check in (False, True):
    loaded = mindspore.load_checkpoint(sys.argv[1], crc_check=crc_check)
    print(json.dumps({name: plain(value) for name, value in loaded.items()}))
"""


def test_real_mindspore_loads_what_we_write(tmp_path, mindspore_python):
    tensors, strings = random_tensors(random.Random(0)), {"note": "naïve 🙂", "empty": ""}
    with (tmp_path / "ours.ckpt").open("wb") as file:
        write_ckpt(file, tensors, strings, slice_bytes=64)
    command = [mindspore_python, "-c", LOAD_IN_MINDSPORE, "ours.ckpt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    expected = strings | {
        name: [name.removeprefix("层."), list(shape), bytes(content).hex()]
        for name, (_, shape, content) in exactly(tensors).items()
    }
    assert [json.loads(line) for line in done.stdout.splitlines()[-2:]] == [expected, expected]

"""The headers of npy, npz and safetensors files. Nothing here can unpickle."""

import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from trainer.data.stored_array import StoredArray, is_gzipped, open_unpacked, reading
from trainer.errors import refuse
from trainer.wording import quoted

_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}

Catalog = dict[str, Callable[[], StoredArray]]
"""Arrays by name. Each is opened on demand, so that one that nobody wants cannot be in the way."""


def npy_name(file_name: str) -> str | None:
    for suffix in (".npy", ".npy.gz"):
        if file_name.lower().endswith(suffix):
            return file_name[: -len(suffix)]
    return None


def folder_catalog(folder: Path) -> Catalog:
    with reading(str(folder)):
        files = [file for file in sorted(folder.iterdir(), reverse=True) if file.name[0] != "."]
    return {name: partial(open_npy, file) for file in files if (name := npy_name(file.name))}


def archive_catalog(path: Path, key: str) -> Catalog:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise refuse(key, f"{path} is not an .npy, .npz or .safetensors file, or a folder of .npy.")
    with reading(str(path)):
        return _npz_catalog(path) if suffix == ".npz" else _safetensors_catalog(path)


def open_npy(path: Path) -> StoredArray:
    with reading(str(path)), open_unpacked(path) as stream:
        unpack = partial(open_unpacked, path) if is_gzipped(path) else None
        return replace(_read_npy_header(stream, path, None), unpack=unpack)


def _npz_catalog(path: Path) -> Catalog:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    return {name: partial(_open_member, path, m, name) for m in members if (name := npy_name(m))}


def _open_member(path: Path, member: str, name: str) -> StoredArray:
    @contextmanager
    def unpack() -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            yield stream

    with reading(f"{path}, array {quoted(name)}"), unpack() as stream:
        return replace(_read_npy_header(stream, path, name), unpack=unpack)


def _read_npy_header(stream: IO[bytes], path: Path, member: str | None) -> StoredArray:
    first = npy.read_magic(stream) == (1, 0)
    try:
        shape, fortran, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
            stream
        )
    except (SyntaxError, TokenError, TypeError):
        raise ValueError("its header is damaged") from None
    if min(shape, default=0) < 0:
        raise ValueError("its header is damaged")
    array = StoredArray(path, shape, dtype, stream.tell(), "F" if fortran else "C", member)
    if dtype.hasobject:
        raise refuse(
            str(array),
            "It holds pickled Python objects, which could run code, and are never loaded. Save it "
            "as numbers or text: array.astype(float), or .astype(str) for labels.",
        )
    if dtype.kind not in "biufSU":
        raise refuse(str(array), f"It holds {dtype.name}, and not plain real numbers or text.")
    return array


def _safetensors_catalog(path: Path) -> Catalog:
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy") as checked:
                names = checked.keys()
        except SafetensorError as error:
            raise ValueError(error) from None
        # The library has checked the offsets, but would read a tensor whole.
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {name: partial(_open_tensor, path, name, header[name], 8 + length) for name in names}


def _open_tensor(path: Path, name: str, entry: dict[str, Any], start: int) -> StoredArray:
    kind = entry["dtype"]
    if kind not in _SAFETENSORS_TYPES:
        raise refuse(f"{path}, array {quoted(name)}", f"Its type, {kind}, is not read. Use F32.")
    dtype, offset = np.dtype(_SAFETENSORS_TYPES[kind]), start + entry["data_offsets"][0]
    shape = tuple(entry["shape"])
    return StoredArray(path, shape, dtype, offset, member=name, bfloat16=kind == "BF16")

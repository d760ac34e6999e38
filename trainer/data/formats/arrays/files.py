"""The arrays in npy, npz and safetensors files. Nothing here can unpickle."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import safe_open

from trainer.data.formats.stored_array import StoredArray
from trainer.data.formats.unpack import is_packed, open_unpacked, reading, unpacked_name
from trainer.errors import refuse
from trainer.wording import quoted

_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}

_PICKLED = (
    "It holds pickled Python objects, which could run code, and are never loaded. Save it as "
    "numbers or text: array.astype(float), or .astype(str) for labels."
)

Catalog = dict[str, Callable[[], StoredArray]]
"""Arrays by name. Each is opened on demand, so that one that nobody wants cannot be in the way."""


def npy_name(file_name: str) -> str | None:
    """The name of the array in an npy file. None for another file."""
    name = unpacked_name(file_name)
    return name[:-4] if name.lower().endswith(".npy") else None


def folder_catalog(folder: Path) -> Catalog:
    """List the npy files of a folder."""
    with reading(str(folder)):
        files = [file for file in sorted(folder.iterdir(), reverse=True) if file.name[0] != "."]
    return {name: partial(open_npy, file) for file in files if (name := npy_name(file.name))}


def archive_catalog(path: Path, key: str) -> Catalog:
    """List the arrays of an npz or safetensors file."""
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise refuse(key, f"{path} is not an .npy, .npz or .safetensors file, or a folder of .npy.")
    with reading(str(path)):
        return _npz_catalog(path) if suffix == ".npz" else _safetensors_catalog(path)


def memory_catalog(arrays: Mapping[str, Any], path: Path) -> Catalog:
    """List arrays, tensors or nested lists that are in memory. `path` names them."""

    def opened(name: str) -> StoredArray:
        values = as_ndarray(arrays[name], f"{path}, array {quoted(name)}")
        array = StoredArray.of(path, values)
        vars(array)["member"] = name
        return _checked(array)

    return {name: partial(opened, name) for name in arrays}


def as_ndarray(values: Any, subject: str) -> NDArray[Any]:
    """Convert an array of any library, or nested lists, to one that holds no Python objects."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    with suppress(ValueError, TypeError):
        if (array := np.asarray(values)).dtype.kind in "OT":
            array = np.array(array.tolist())
        if not array.dtype.hasobject:
            return array
    raise refuse(subject, "Expected numbers, in the same shape for each example.")


def open_npy(path: Path) -> StoredArray:
    with reading(str(path)):
        if is_packed(path):
            return _packed_npy(path, None, partial(open_unpacked, path))
        try:
            mapped = npy.open_memmap(path, "r")
        except ValueError as error:
            if "Python objects" in str(error):
                raise refuse(str(path), _PICKLED) from None
            raise ValueError(f"it is damaged or cut short ({error})") from None
        order: Literal["C", "F"] = "C" if mapped.flags.c_contiguous else "F"
        return _checked(StoredArray(path, mapped.shape, mapped.dtype, mapped.offset, order))


def _npz_catalog(path: Path) -> Catalog:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    return {name: partial(_open_member, path, m, name) for m in members if (name := npy_name(m))}


def _open_member(path: Path, member: str, name: str) -> StoredArray:
    @contextmanager
    def unpack() -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            yield stream

    with reading(f"{path}, array {quoted(name)}"):
        return _packed_npy(path, name, unpack)


def _packed_npy(
    path: Path, member: str | None, unpack: Callable[[], AbstractContextManager[IO[bytes]]]
) -> StoredArray:
    """Open a compressed npy by its header: `np.load` would unpack it before its size is checked."""
    with unpack() as stream:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        offset = stream.tell()
    if min(shape, default=0) < 0:
        raise ValueError("its header is damaged")
    return _checked(
        StoredArray(path, shape, dtype, offset, "F" if fortran else "C", member, unpack)
    )


def _checked(array: StoredArray) -> StoredArray:
    if array.dtype.hasobject:
        raise refuse(str(array), _PICKLED)
    if array.dtype.kind not in "biufSUM":
        reason = f"It holds {array.dtype.name}, and not plain real numbers or text."
        raise refuse(str(array), reason)
    return array


def _safetensors_catalog(path: Path) -> Catalog:
    """List the tensors of a safetensors file, to be mapped: the library would read each whole.

    They lie end to end, up to the end of the file, as the library has checked.
    """
    catalog: Catalog = {}
    offset = path.stat().st_size
    with safe_open(path, "numpy") as file:
        for name in reversed(file.offset_keys()):
            tensor = file.get_slice(name)
            kind, shape = tensor.get_dtype(), tuple(tensor.get_shape())
            bits = int(digits[0]) if (digits := re.search(r"\d+", kind)) else 8
            offset -= math.prod(shape) * bits // 8
            catalog[name] = partial(_open_tensor, path, name, kind, shape, offset)
    return dict(sorted(catalog.items()))


def _open_tensor(
    path: Path, name: str, kind: str, shape: tuple[int, ...], offset: int
) -> StoredArray:
    if kind not in _SAFETENSORS_TYPES:
        raise refuse(f"{path}, array {quoted(name)}", f"Its type, {kind}, is not read. Use F32.")
    dtype = np.dtype(_SAFETENSORS_TYPES[kind])
    return StoredArray(path, shape, dtype, offset, member=name, bfloat16=kind == "BF16")

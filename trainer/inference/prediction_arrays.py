"""Writes a task's answers as a NumPy `.npz` archive, which keeps their shapes and types."""

import shutil
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from trainer.errors import refuse
from trainer.inference.prediction_table import apart_from, as_column
from trainer.tasks.base import Answers

_BYTES_IN_MEMORY = 2**24


def write_arrays(
    file: BinaryIO, passes: Iterable[Answers], carried: Mapping[str, list[str]]
) -> None:
    """Write an array for each carried column and each answer, with an example on the first axis.

    An archive holds one array after another, so large ones wait in temporary files meanwhile.
    """
    lists: dict[str, list[Any]] = {}
    spooled: dict[str, _Spool] = {}
    with ExitStack() as stack:
        for answers in passes:
            for name, values in answers.items():
                if isinstance(column := as_column(values), list):
                    lists.setdefault(name, []).extend(column)
                    continue
                if name not in spooled:
                    spool = stack.enter_context(SpooledTemporaryFile(_BYTES_IN_MEMORY))
                    spooled[name] = _Spool(spool, column)
                spooled[name].append(column)
        repeated = zip(apart_from([*lists, *spooled], [*carried]), carried.values(), strict=True)
        arrays = {name: np.array(texts, dtype=str) for name, texts in repeated}
        arrays |= {name: _plain_array(name, items) for name, items in lists.items()}
        with zipfile.ZipFile(file, "w") as archive:
            for name in (*arrays, *spooled):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    if name in arrays:
                        npy.write_array(member, arrays[name], allow_pickle=False)
                    else:
                        spooled[name].copy_to(member)


class _Spool:
    """An array that grows along its first axis, in a file."""

    def __init__(self, file: IO[bytes], like: NDArray[Any]) -> None:
        self._file, self._dtype, self._shape, self._rows = file, like.dtype, like.shape[1:], 0

    def append(self, rows: NDArray[Any]) -> None:
        self._file.write(rows.astype(self._dtype, copy=False).tobytes())
        self._rows += len(rows)

    def copy_to(self, member: IO[bytes]) -> None:
        shape, descr = (self._rows, *self._shape), npy.dtype_to_descr(self._dtype)
        npy.write_array_header_1_0(member, {"descr": descr, "fortran_order": False, "shape": shape})
        self._file.seek(0)
        shutil.copyfileobj(self._file, member)


def _plain_array(name: str, items: list[Any]) -> NDArray[Any]:
    """An array of objects would be stored as a pickle."""
    try:
        if not (array := np.array(items)).dtype.hasobject:
            return array
    except ValueError:
        pass
    raise refuse("output", f"The answer {name} is no array of numbers or of text. Write a .csv.")

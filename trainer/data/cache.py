"""Prepared examples: in memory if they are few, and else written once to a file that is mapped."""

import contextlib
import hashlib
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from trainer.errors import refuse
from trainer.rundir.paths import cache_directory

IN_MEMORY_BYTES = 2**28
MAX_BYTES = 2**40
_BLOCK_BYTES = 2**24
_SAMPLE_VALUES = 2**26
_KEPT_SECONDS = 30 * 24 * 3600
_FORMAT = 1
"""Raise it whenever the same files and settings are prepared to other bytes."""

_confidential = ContextVar("confidential", default=False)


@dataclass(frozen=True)
class HashedArray:
    """An array, with the SHA-256 of its bytes."""

    array: NDArray[Any]
    digest: str


@contextlib.contextmanager
def confidential(wanted: bool) -> Iterator[None]:
    """Leave the files that `store` writes in this block unnamed, so that they end with the run."""
    token = _confidential.set(wanted or _confidential.get())
    try:
        yield
    finally:
        _confidential.reset(token)


def is_confidential() -> bool:
    return _confidential.get()


def store(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    blocks: Iterable[NDArray[Any]],
    identity: Callable[[], object],
    source_bytes: int = 0,
) -> HashedArray:
    """Join `blocks` into an array, in memory or mapped. A cached one is used without drawing them.

    `identity` gives all that the contents depend on; its `repr` is hashed. A large `source_bytes`
    has a small array cached too, as it is slow to make.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    chunks = (np.ascontiguousarray(block).reshape(-1).view(np.uint8) for block in blocks)
    if max(size, source_bytes) <= IN_MEMORY_BYTES:
        content, at = np.empty(size, np.uint8), 0
        for chunk in chunks:
            content[at : at + len(chunk)] = chunk
            at += len(chunk)
        return HashedArray(
            content.view(dtype).reshape(shape), hashlib.sha256(content.data).hexdigest()
        )

    directory = cache_directory("data")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if _confidential.get():
            with tempfile.TemporaryFile(dir=directory) as file:
                digest = _fill(file, directory, size, chunks)
                return HashedArray(np.memmap(file, dtype, "r", shape=shape), digest)
        facts = _FORMAT, shape, np.dtype(dtype).str, identity()
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        # One process prepares; other runs wait for its result.
        with FileLock(directory / f"{key}.lock"):
            entry = _find(directory, key) or _write(directory, key, size, chunks)
            return HashedArray(
                np.memmap(entry, dtype, "r", shape=shape), entry.stem.partition("-")[2]
            )
    except OSError as error:
        raise refuse(
            "TRAIN_CACHE",
            f"The prepared data ({_gib(size)}) cannot be kept in {directory}: {error.strerror}. "
            "Set TRAIN_CACHE to a folder that has room for it.",
        ) from None


def check_size(size: int, subject: str, way_out: str = "") -> None:
    """Refuse prepared data of more than `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise refuse(
            subject, f"That comes to {_gib(size)}; the limit is {_gib(MAX_BYTES)}.{way_out}"
        )


def in_blocks(rows: NDArray[np.int64], bytes_each: int) -> Iterator[NDArray[np.int64]]:
    """Cut `rows` into blocks that fit in memory."""
    step = max(1, _BLOCK_BYTES // bytes_each)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def sample_of(rows: NDArray[np.int64], values_each: int) -> NDArray[np.int64]:
    """All of `rows`, or else enough for statistics, evenly spaced."""
    return rows[:: -(-len(rows) // max(256, _SAMPLE_VALUES // values_each))]


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise refuse(str(path), f"The file cannot be read: {error.strerror}.") from None


def rows_digest(rows: NDArray[np.int64]) -> str:
    return hashlib.sha256(rows.tobytes()).hexdigest()


def _find(directory: Path, key: str) -> Path | None:
    for entry in directory.glob(f"{key}-*.bin"):
        entry.touch()
        if entry.stem == f"{key}-{file_digest(entry)}":
            return entry
        entry.unlink()
    return None


def _write(directory: Path, key: str, size: int, chunks: Iterator[NDArray[np.uint8]]) -> Path:
    partial = directory / f"{key}.partial"
    partial.unlink(missing_ok=True)
    remove_unused(directory)
    try:
        with partial.open("wb") as file:
            digest = _fill(file, directory, size, chunks)
        return partial.replace(directory / f"{key}-{digest}.bin")
    finally:
        partial.unlink(missing_ok=True)


def _fill(file: IO[bytes], directory: Path, size: int, chunks: Iterator[NDArray[np.uint8]]) -> str:
    """Write a file in `directory`, and return its digest."""
    if size > (free := shutil.disk_usage(directory).free):
        raise OSError(0, f"only {_gib(free)} are free")
    digest = hashlib.sha256()
    # Not through a map, where a full disk would be a signal. Nor synced: `_find` checks it.
    for chunk in chunks:
        digest.update(chunk.data)
        file.write(chunk.data)
    file.flush()
    return digest.hexdigest()


def remove_unused(directory: Path) -> None:
    """Delete entries that were not used for a month. A run that has one mapped can go on."""
    for path in [*directory.rglob("*.bin"), *directory.rglob("*.partial")]:
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"

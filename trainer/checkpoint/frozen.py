"""Stores a run's frozen tensors once, in `checkpoints/frozen/`, and repairs their files.

The bytes of a file follow from its tensors and the key alone, whatever the layout. So a damaged
one can be written again from any good values, and the hash in the manifests proves it right.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from trainer.checkpoint import mirror
from trainer.checkpoint.directory import write_synced
from trainer.checkpoint.format import encryption, packing
from trainer.checkpoint.format.arrays import Outline, encode_header, in_order
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.encryption import Bytes
from trainer.checkpoint.format.manifest import (
    FROZEN,
    FrozenIndex,
    Piece,
    StoredFile,
    StoredTensor,
    verify_file,
)
from trainer.checkpoint.format.tensors import DTYPES, to_array
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.store import CheckpointStore
from trainer.errors import InputError, RunError
from trainer.rundir.files import sync_directory
from trainer.state import MODEL

Fetch = Callable[[str], Tensor]
"""Gives a whole tensor by its plain name."""
_Origin = tuple[str, Callable[[FrozenIndex, str], None]]
"""A place that a file may be restored from: in words, and the function that does it."""


class FrozenFiles:
    """The leader's view of the frozen tensors on disk."""

    def __init__(self, store: CheckpointStore, names: Collection[str]) -> None:
        """`names` are the plain names of all the model's frozen tensors."""
        self.index: FrozenIndex | None = None
        """What new checkpoints refer to, once `are_stored` has held or `store` has returned."""
        self._store = store
        self._directory = store.checkpoint_dir
        self._names = {MODEL + name for name in names}
        self._stamps: list[object] | None = None

    def step_to_read(self) -> int | None:
        """The checkpoint to take the frozen tensors from: the newest, and at best a whole state."""
        infos = self._directory.infos().values()
        newest = max(infos, key=lambda info: (info.resumable, info.step), default=None)
        return newest.step if newest else None

    def are_stored(self, hashed: bool = False) -> bool:
        """Whether the files are as they were written: by their size and time, or if `hashed`."""
        if self.index is None:
            self._adopt_newest()
        if self.index is None:
            return False
        if hashed:
            return not any(self._survey(*file)[1] for file in self.index.files.items())
        return self._stamps == self._stamp(self.index)

    def store(self, weights: WholeWeights) -> None:
        """Write the tensors, or else those files of theirs that are damaged or missing."""
        if self.index is None:
            self.index = self._write_all(weights)
        else:
            self._repair(self.index, [("memory", partial(self._rewrite, lambda: weights.fetch))])
        self._stamps = self._stamp(self.index)

    def repair(self, step: int, first_weights: Callable[[], Fetch]) -> None:
        """Repair the files of a checkpoint without the tensors in memory, or raise `Damaged`."""
        if index := self._directory.manifest(step).frozen_index():
            sources = [("the mirror", self._download)] if self._store.spec.mirror else []
            rewrite = partial(self._rewrite, cache(first_weights))
            self._repair(index, [*sources, ("the model's first weights", rewrite)])

    def _adopt_newest(self) -> None:
        """Go on with the files of the newest checkpoint, unless a key was added since."""
        if (step := self.step_to_read()) is None:
            return
        manifest, key = self._directory.manifest(step), self._store.key
        if (index := manifest.frozen_index()) is None or manifest.key_id != (key and key.id):
            return
        if {*index.tensors, *index.tied} == self._names:
            self.index, folder = index, self._directory.directory(step)
            # A copied run has files in place of links, and loading has read only one of each.
            with suppress(OSError):
                paths = ((manifest.path_of(folder, name), name) for name in index.files)
                if all(path.samefile(self._directory.frozen / name) for path, name in paths):
                    self._stamps = self._stamp(index)

    def _stamp(self, index: FrozenIndex) -> list[object]:
        try:
            found = [(self._directory.frozen / name).stat() for name in index.files]
        except OSError:
            return []
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in found]

    def _write_all(self, weights: WholeWeights) -> FrozenIndex:
        began, folder = time.perf_counter(), self._directory.create_frozen()
        suffix = encryption.SUFFIX if self._store.key else ""
        files, tensors = {}, {}
        for number, outline in enumerate(_divided(weights.outline)):
            (unnamed := folder / ".partial").unlink(missing_ok=True)
            try:
                stored = write_synced(unnamed, self._encode(outline, weights.fetch, bool(suffix)))
                name = f"{FROZEN}-{number}.{stored.sha256[:8]}.safetensors{suffix}"
                unnamed.replace(folder / name)
            finally:
                unnamed.unlink(missing_ok=True)
            files[name] = stored
            for key, (dtype, shape, _) in outline.items():
                pieces = [Piece(file=name, key=key)]
                tensors[MODEL + key] = StoredTensor(dtype=dtype, shape=list(shape), pieces=pieces)
        sync_directory(folder)
        written, seconds = sum(file.size for file in files.values()), time.perf_counter() - began
        self._store.emit("frozen_saved", bytes_written=written, seconds=seconds)
        tied = {MODEL + name: MODEL + owner for name, owner in weights.tied.items()}
        return FrozenIndex(files=files, tensors=tensors, tied=tied)

    def _encode(self, outline: Outline, fetch: Fetch, encrypted: bool) -> Iterable[Bytes]:
        """The bytes of one file, with one tensor in memory at a time."""

        def parts() -> Iterator[Bytes]:
            yield encode_header(outline, None)
            for name in in_order(outline):
                yield to_array(fetch(name).to(DTYPES[outline[name][0]])).data

        key = self._store.key if encrypted else None
        # A salt that follows from the content repeats only where the content does.
        return encryption.encrypt(parts(), key, key.fingerprint(parts())) if key else parts()

    def _repair(self, index: FrozenIndex, sources: Sequence[_Origin]) -> None:
        """Replace each bad copy of a file by a good one, or else from the first source that can."""
        for name, stored in index.files.items():
            good, bad = self._survey(name, stored)
            if not bad:
                continue
            own: list[_Origin] = [("another copy", partial(self._copy, good))] if good else []
            damage, failures = next(iter(bad.values())), []
            for origin, restore in [*own, *sources]:
                try:
                    restore(index, name)
                    break
                except (OSError, RunError, InputError) as error:
                    failures.append(f"from {origin} ({' '.join(str(error).split()).rstrip('.')})")
            else:
                raise Damaged(f"{damage}, and cannot be restored {', or '.join(failures)}")
            for path in bad.keys() - {self._directory.frozen / name}:
                path.unlink(missing_ok=True)
                self._directory.link_frozen(name, path.parent)
            text = f"The frozen weights were damaged: {damage}. It was restored from {origin}."
            self._store.emit("frozen_repaired", file=name, origin=origin, message=text)

    def _survey(self, name: str, stored: StoredFile) -> tuple[Path | None, dict[Path, Damaged]]:
        """A good copy of a file if there is one, and what is wrong with each of the others."""
        links = (self._directory.directory(step) / name for step in self._directory.steps())
        verdicts: dict[object, Damaged | None] = {}
        good, bad = None, {}
        for path in [self._directory.frozen / name, *filter(Path.exists, links)]:
            inode = path.lstat().st_ino if path.exists() else path
            if inode not in verdicts:
                try:
                    verify_file(path, stored)
                    verdicts[inode], good = None, good or path
                except Damaged as damage:
                    verdicts[inode] = damage
            if verdict := verdicts[inode]:
                bad[path] = verdict
        return good, bad

    def _copy(self, good: Path, index: FrozenIndex, name: str) -> None:
        if good != self._directory.frozen / name:
            with good.open("rb") as file:
                chunks = iter(partial(file.read, 2**20), b"")
                self._directory.put_frozen(name, index.files[name], chunks)

    def _download(self, index: FrozenIndex, name: str) -> None:
        mirror.fetch_frozen(self._store.run, self._store.spec, name, index.files[name])

    def _rewrite(self, values: Callable[[], Fetch], index: FrozenIndex, name: str) -> None:
        outline = {
            piece.key: (t.dtype, tuple(t.shape), math.prod(t.shape) * DTYPES[t.dtype].itemsize)
            for t in index.tensors.values()
            for piece in t.pieces
            if piece.file == name
        }
        parts = self._encode(outline, values(), name.endswith(encryption.SUFFIX))
        self._directory.put_frozen(name, index.files[name], parts)


def _divided(outline: Outline) -> Iterator[Outline]:
    """The tensors of each file."""
    together: dict[str, tuple[str, tuple[int, ...], int]] = {}
    total = 0
    for name, (dtype, shape, size) in sorted(outline.items()):
        if together and total + size > packing.FILE_BYTES:
            yield together
            together, total = {}, 0
        together[name] = dtype, shape, size
        total += size
    yield together

"""A file of weights that stands alone, read slice by slice."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from trainer.checkpoint import encryption
from trainer.checkpoint.damage import Damaged
from trainer.checkpoint.encryption import Key
from trainer.checkpoint.regions import Slice, whole
from trainer.checkpoint.streaming import ReadTarget, Stream, new_target
from trainer.checkpoint.tensors import SHA256, UNHASHED, is_encrypted, pop_ties
from trainer.errors import refuse


def read_slices(
    path: Path, key: Key | None, slices: Mapping[str, Slice]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """As `read_safetensors`, but only these parts are ever in memory."""
    try:
        header = Stream(_plain(path, key), str(path)).header()
        metadata = dict(header.metadata)
        recorded = metadata.pop(SHA256, None)
        tied = pop_ties(metadata, header.forms, path)
        targets: dict[str, ReadTarget] = {}
        for name, part in slices.items():
            if (owner := tied.get(name, name)) not in targets:
                targets[owner] = new_target(name, header.forms.get(owner), part)

        digest = hashlib.sha256(header.raw.replace((recorded or "").encode(), UNHASHED.encode(), 1))

        def hashed() -> Iterator[bytes]:
            unseen = len(header.raw)
            for chunk in _plain(path, key):
                digest.update(chunk[unseen:])
                unseen = max(unseen - len(chunk), 0)
                yield chunk

        stream = Stream(hashed(), str(path))
        if stream.header() != header:
            raise Damaged(f"{path} changed while it was read")
        stream.deliver(header, {n: [(whole(header.forms[n].shape), t)] for n, t in targets.items()})
    except OSError as error:
        raise refuse(str(path), f"It cannot be read: {error.strerror}.") from None
    if recorded and digest.hexdigest() != recorded:
        raise Damaged(f"{path} does not match its hash")
    return {name: targets[tied.get(name, name)].tensor for name in slices}, metadata


def _plain(path: Path, key: Key | None) -> Iterator[bytes]:
    with path.open("rb") as file:
        if is_encrypted(file):
            yield from encryption.decrypt(file, key, str(path))
        else:
            yield from iter(partial(file.read, 2**18), b"")

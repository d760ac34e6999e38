"""`checkpoint.background=process`: a `Writer` in a child that maps the staging buffer."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format.arrays import Array
from trainer.checkpoint.format.encryption import Key
from trainer.checkpoint.format.manifest import Label
from trainer.checkpoint.format.regions import Slice, format_region, parse_region
from trainer.checkpoint.writer import Draft, Emit, Receipt, Share, Writer
from trainer.errors import RunError
from trainer.process.children import HelperProcess, serve
from trainer.schema.checkpoint import CheckpointSpec


class WriterProcess:
    """Call `write` from one thread only, which outlives this: the child dies with that thread."""

    def __init__(self, writer: Writer, descriptor: int, offsets: Mapping[str, int]) -> None:
        self._writer = writer
        self._descriptor = descriptor
        self._offsets = offsets
        self._child: HelperProcess | None = None

    def write(self, draft: Draft) -> Receipt:
        writer = self._writer
        if self._child is None or not self._child.alive:
            self.close()
            self._child = HelperProcess(__name__, [self._descriptor])
        request = {
            "shelf": str(writer.checkpoint_dir.path.absolute()),
            "spec": writer.spec.model_dump(mode="json"),
            "key": writer.key.secret.hex() if writer.key else None,
            "descriptor": self._descriptor,
            "label": draft.label.model_dump(),
            "progress": draft.progress,
            "tied": draft.tied,
            "share": draft.share and _pack(draft.share),
            "arrays": {
                name: (array.dtype, array.shape, self._offsets[name], len(array.data))
                for name, array in draft.arrays.items()
            },
        }
        try:
            return Receipt.model_validate(self._child.ask(request, writer.emit))
        except RunError:
            # The cause may be the child's own, such as a limit that it inherited.
            self.close()
            raise

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


class _Server:
    """The child's side. It keeps its mapping, and what it knows of the shelf, between saves."""

    def __init__(self) -> None:
        self._opened: tuple[Writer, memoryview] | None = None

    def __call__(self, request: dict[str, Any], emit: Emit) -> dict[str, Any]:
        if self._opened is None:
            key = Key(bytes.fromhex(request["key"])) if request["key"] else None
            spec = CheckpointSpec.model_validate(request["spec"])
            self._opened = (
                Writer(CheckpointDirectory(Path(request["shelf"])), spec, key, emit),
                memoryview(mmap.mmap(request["descriptor"], 0, access=mmap.ACCESS_READ)),
            )
        writer, memory = self._opened
        arrays = {
            name: Array(dtype, tuple(shape), memory[start : start + length])
            for name, (dtype, shape, start, length) in request["arrays"].items()
        }
        label = Label(**request["label"])
        share = request["share"] and _unpack(*request["share"])
        draft = Draft(label, request["progress"], arrays, request["tied"], share)
        return writer.write(draft).model_dump()


def _pack(share: Share) -> list[Any]:
    slices = {name: (part.shape, format_region(part.region)) for name, part in share.slices.items()}
    return [share.token, share.rank, slices]


def _unpack(token: str, rank: int, slices: dict[str, Any]) -> Share:
    parts = {
        n: Slice(tuple(shape), parse_region(text, shape)) for n, (shape, text) in slices.items()
    }
    return Share(token, rank, parts)


if __name__ == "__main__":
    serve(_Server())

"""`checkpoint.background=process`: a `Writer` in a child that maps the staging buffer."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format.arrays import Array
from trainer.checkpoint.format.encryption import Key
from trainer.checkpoint.format.manifest import CheckpointInfo, FrozenIndex
from trainer.checkpoint.format.regions import Slice, format_region, parse_region
from trainer.checkpoint.writer import Emit, SaveRequest, Shard, Writer, WriteResult
from trainer.errors import RunError
from trainer.process.children import HelperProcess, serve
from trainer.schema.checkpoint import CheckpointSpec


class WriterProcess:
    """Has a child process write what is in a shared staging buffer.

    Call `write` from one thread only, which outlives this: the child dies with that thread.
    """

    def __init__(self, writer: Writer, descriptor: int, offsets: Mapping[str, int]) -> None:
        self._writer = writer
        self._descriptor = descriptor
        self._offsets = offsets
        self._child: HelperProcess | None = None

    def write(self, request: SaveRequest) -> WriteResult:
        writer = self._writer
        if self._child is None or not self._child.alive:
            self.close()
            self._child = HelperProcess(__name__, [self._descriptor])
        message = {
            "directory": str(writer.checkpoint_dir.path.absolute()),
            "spec": writer.spec.model_dump(mode="json"),
            "key": writer.key.secret.hex() if writer.key else None,
            "descriptor": self._descriptor,
            "info": request.info.model_dump(),
            "progress": request.progress,
            "tied": request.tied,
            "frozen": request.frozen and request.frozen.model_dump(),
            "shard": request.shard and _pack(request.shard),
            "arrays": {
                name: (array.dtype, array.shape, self._offsets[name], len(array.data))
                for name, array in request.arrays.items()
            },
        }
        try:
            return WriteResult.model_validate(self._child.ask(message, writer.emit))
        except RunError:
            # The cause may be the child's own, such as a limit that it inherited.
            self.close()
            raise

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


class _WriterServer:
    """The child's side. It keeps its writer and its mapping of the buffer between saves."""

    def __init__(self) -> None:
        self._opened: tuple[Writer, memoryview] | None = None

    def __call__(self, message: dict[str, Any], emit: Emit) -> dict[str, Any]:
        if self._opened is None:
            key = Key(bytes.fromhex(message["key"])) if message["key"] else None
            spec = CheckpointSpec.model_validate(message["spec"])
            self._opened = (
                Writer(CheckpointDirectory(Path(message["directory"])), spec, key, emit),
                memoryview(mmap.mmap(message["descriptor"], 0, access=mmap.ACCESS_READ)),
            )
        writer, memory = self._opened
        arrays = {
            name: Array(dtype, tuple(shape), memory[start : start + length])
            for name, (dtype, shape, start, length) in message["arrays"].items()
        }
        info = CheckpointInfo(**message["info"])
        shard = message["shard"] and _unpack(*message["shard"])
        frozen = message["frozen"] and FrozenIndex.model_validate(message["frozen"])
        request = SaveRequest(info, message["progress"], arrays, message["tied"], shard, frozen)
        return writer.write(request).model_dump()


def _pack(shard: Shard) -> list[Any]:
    slices = {name: (part.shape, format_region(part.region)) for name, part in shard.slices.items()}
    return [shard.token, shard.rank, slices]


def _unpack(token: str, rank: int, slices: dict[str, Any]) -> Shard:
    parts = {
        n: Slice(tuple(shape), parse_region(text, shape)) for n, (shape, text) in slices.items()
    }
    return Shard(token, rank, parts)


if __name__ == "__main__":
    serve(_WriterServer())

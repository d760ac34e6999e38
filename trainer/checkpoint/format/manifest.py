"""`manifest.json`: what a checkpoint holds. A checkpoint exists once its manifest does."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_serializer,
    model_validator,
)

from trainer.checkpoint.format.damage import Damaged, open_stored
from trainer.checkpoint.format.migration import migrate_manifest
from trainer.checkpoint.format.regions import format_region, parse_region, size_of, whole
from trainer.errors import RunError
from trainer.state import MODEL

NAME = "manifest.json"
VERSION = 3
"""The newest that is read. Only patches need it, and frozen tensors 2. The rest is 1."""
PATCH_ROWS = "@rows"
"""The key, in a patch's file, of the numbers of the rows that it replaces."""
FROZEN = "frozen"
"""The folder, beside the checkpoints, of the frozen tensors' files. Their names start with it."""
MAX_BYTES = 64 * 2**20
TENSOR_FILE = re.compile(r"[a-z]{1,32}(-[0-9]{1,9})?\.[0-9a-f]{8}\.safetensors(\.enc)?")
"""The only file names that a manifest may hold, so none can point outside its directory."""

WHOLE = {"kind": "whole"}
SLICED = {"kind": "sliced"}
_HASH_LINE = re.compile(rb'\{"sha256": "([0-9a-f]{64})",\n')

Size = Annotated[int, Field(ge=0, lt=2**63)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class NewerFormat(RunError):
    """A later release wrote the checkpoint, so this one must not read, replace or remove it."""


class _Node(BaseModel):
    # Unknown fields are ignored: a later version may add ones that a reader can do without.
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class StoredFile(_Node):
    """The size and hashes of one file."""

    size: Size
    sha256: Digest
    """Of the bytes on disk, so a checkpoint can be verified without its key."""
    fingerprint: Digest | None = None
    """Of the plain bytes, and keyed if they are encrypted. Only deduplication records it."""


class Piece(_Node):
    """Where a tensor, or a part of one, is stored: a file, and a key in it."""

    file: str
    key: str
    region: Annotated[str, Field(max_length=4096)] | None = None
    """In a sliced checkpoint, the part of the tensor that it is."""

    @model_serializer
    def _fields(self) -> dict[str, str]:
        return {name: value for name, value in self if value is not None}


class StoredTensor(_Node):
    """The type and shape of a tensor, and its pieces."""

    dtype: str
    shape: Annotated[list[Size], Field(max_length=64)]
    pieces: Annotated[list[Piece], Field(min_length=1)]
    """Those without a region are joined along the first dimension."""
    patches: list[Piece] = Field(default_factory=list)
    """Each replaces some rows, in this order. A region is one that holds them all."""

    @model_serializer
    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in self if value or name != "patches"}


class CheckpointInfo(_Node):
    """The small part of a manifest that retention goes by."""

    step: Size
    time: float
    """Unix seconds."""
    contents: Literal["state", "weights"] = "state"
    score: float | None = None
    """Higher is better."""
    objective: str | None = None
    """What the score measures. Only scores of one objective are ranked together."""
    pinned: bool = False

    @property
    def resumable(self) -> bool:
        return self.contents == "state"


class FrozenIndex(_Node):
    """The part of a manifest that describes the frozen tensors. Each is stored in one piece."""

    files: dict[str, StoredFile]
    tensors: dict[str, StoredTensor]
    tied: dict[str, str]

    def also_under(self, prefixes: Iterable[str]) -> "FrozenIndex":
        """The same tensors, tied to their names under further prefixes, such as `best/`."""
        owners = {name: name for name in self.tensors} | self.tied
        tied = {p + name.removeprefix(MODEL): to for p in prefixes for name, to in owners.items()}
        return self.model_copy(update={"tied": self.tied | tied})

    def listed(self, sliced: bool) -> dict[str, StoredTensor]:
        """The tensors as a manifest lists them: a sliced one gives every piece a region."""
        listed = {}
        for name, tensor in self.tensors.items():
            region = format_region(whole(tensor.shape)) if sliced else None
            pieces = [piece.model_copy(update={"region": region}) for piece in tensor.pieces]
            listed[name] = tensor.model_copy(update={"pieces": pieces})
        return listed


class Manifest(CheckpointInfo):
    """All that a checkpoint holds, and where."""

    version: Literal[1, 2, 3] = 1
    layout: dict[str, str] = WHOLE
    key_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None
    metadata: dict[str, str | bool | int | float]
    progress: dict[str, Any]
    files: dict[str, StoredFile]
    tensors: dict[str, StoredTensor]
    tied: dict[str, str]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not all(TENSOR_FILE.fullmatch(name) for name in self.files):
            raise ValueError("it names a file that is no part of a checkpoint")
        pieces = [piece for t in self.tensors.values() for piece in (*t.pieces, *t.patches)]
        if {piece.file for piece in pieces} != self.files.keys():
            raise ValueError("its files are not the ones that its tensors use")
        # Or a small file could be made to unfold into any amount of memory.
        if len({(piece.file, piece.key) for piece in pieces}) < len(pieces):
            raise ValueError("it uses a piece twice")
        if any(name in self.tensors or to not in self.tensors for name, to in self.tied.items()):
            raise ValueError("its tied weights do not match its tensors")
        for tensor in self.tensors.values() if self.sliced else ():
            regions = [parse_region(piece.region or "", tensor.shape) for piece in tensor.pieces]
            for patch in tensor.patches:
                parse_region(patch.region or "", tensor.shape)
            if sum(map(size_of, regions)) != math.prod(tensor.shape):
                raise ValueError("the pieces of a tensor do not add up to it")
        return self

    @property
    def sliced(self) -> bool:
        return self.layout == SLICED

    def is_frozen(self, file: str) -> bool:
        """Whether a file holds frozen tensors, and so is shared by all of a run's checkpoints."""
        return self.version >= 2 and file.startswith(f"{FROZEN}-")

    def path_of(self, directory: Path, file: str) -> Path:
        """Where a file is read. A frozen one is linked into `directory` only where links work."""
        if self.is_frozen(file) and not os.path.lexists(directory / file):
            return directory.absolute().parent / FROZEN / file
        return directory / file

    def frozen_index(self) -> FrozenIndex | None:
        """The frozen tensors under their `model/` names, or None if none has a shared file."""
        files = {name: stored for name, stored in self.files.items() if self.is_frozen(name)}
        tensors = {name: t for name, t in self.tensors.items() if t.pieces[0].file in files}
        tied = {n: to for n, to in self.tied.items() if to in tensors and n.startswith(MODEL)}
        return FrozenIndex(files=files, tensors=tensors, tied=tied) if files else None

    def owner(self, name: str) -> str:
        """The name that a tensor is stored under."""
        return self.tied.get(name, name)

    def info(self) -> CheckpointInfo:
        return CheckpointInfo(**{name: getattr(self, name) for name in CheckpointInfo.model_fields})

    def encode(self) -> bytes:
        """The bytes of `manifest.json`."""
        fields = {"version": self.version} | self.model_dump()
        lines = (f"{json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in fields.items())
        content = with_hash_line(" " + ",\n ".join(lines) + "\n}\n")
        if len(content) > MAX_BYTES:
            raise RunError(f"The manifest would be larger than {MAX_BYTES >> 20} MiB.")
        return content


def with_hash_line(members: str) -> bytes:
    """Open a JSON object with a line that holds the hash of all that follows."""
    rest = members.encode()
    return b'{"sha256": "%s",\n%s' % (hashlib.sha256(rest).hexdigest().encode(), rest)


def parse_manifest(content: bytes, source: str | Path) -> Manifest:
    """Verify, migrate and validate a manifest. Raises `Damaged` or `NewerFormat`."""
    if len(content) > MAX_BYTES:
        raise Damaged(f"{NAME} is larger than {MAX_BYTES >> 20} MiB")
    # The hash comes first: a flipped bit must not pass for a newer version.
    first = _HASH_LINE.match(content)
    if not first or hashlib.sha256(content[first.end() :]).hexdigest() != first[1].decode():
        raise Damaged(f"{NAME} does not match its hash")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        raise Damaged(f"{NAME} is not valid JSON") from None
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise Damaged(f"{NAME} has no format version")
    if version > VERSION:
        raise NewerFormat(
            f"{source} has format version {version}, and this train reads up to {VERSION}. "
            "Upgrade train; the checkpoint was left as it is."
        )
    fields = migrate_manifest(fields)
    if fields["layout"] not in (WHOLE, SLICED):
        raise NewerFormat(
            f"{source} has a layout that this train cannot read. "
            "Upgrade train; the checkpoint was left as it is."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))[:100]
        reason = problem["msg"].removeprefix("Value error, ")
        raise Damaged(
            f"{NAME} is invalid: {reason}" + (f" at {where!r}" if where else "")
        ) from None


def read_manifest(directory: Path) -> Manifest:
    with open_stored(directory / NAME) as file:
        content = file.read(min(_size(file), MAX_BYTES + 1))
    return parse_manifest(content, directory)


def verify_file(path: Path, stored: StoredFile) -> None:
    """Check a file against its record without holding it in memory."""
    with open_stored(path) as file:
        check_size(path.name, file, stored)
        digest = hashlib.sha256()
        while block := file.read(2**20):
            digest.update(block)
    check_hash(path.name, digest.hexdigest(), stored)


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def check_size(name: str, file: BinaryIO, stored: StoredFile) -> None:
    if (size := _size(file)) != stored.size:
        raise Damaged(f"{name} has {size:,} bytes instead of {stored.size:,}")


def check_hash(name: str, sha256: str, stored: StoredFile) -> None:
    if sha256 != stored.sha256:
        raise Damaged(f"{name} does not match its hash")

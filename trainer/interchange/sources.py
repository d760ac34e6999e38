"""One way to open stored weights, whoever wrote them. Formats are told apart by content."""

from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from trainer.checkpoint.directory import STEP
from trainer.checkpoint.format import encryption, manifest
from trainer.checkpoint.format.weights_file import SHA256, read_safetensors
from trainer.checkpoint.inputs import KeyFile, reading
from trainer.checkpoint.reader import load
from trainer.checkpoint.result import Which, read_weights
from trainer.errors import refuse
from trainer.interchange.mindspore.cipher import GCM, KeyMismatch, cipher_of, read_keys
from trainer.interchange.mindspore.reader import is_ckpt, read_ckpt
from trainer.interchange.mindspore.safetensors_crc import crc_matches
from trainer.interchange.mindspore.wire import Malformed
from trainer.models.reference import without_reference
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec
from trainer.state import MODEL

_HEAD_BYTES = 512
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_ZIP_START = b"PK\x03\x04"
_FORMATS = "a run, a checkpoint directory, a safetensors file or a MindSpore .ckpt"


class Kind(Enum):
    """What a path of stored weights holds."""

    RUN = "run"
    CHECKPOINT = "checkpoint"
    SAFETENSORS = "safetensors"
    ENCRYPTED = "encrypted safetensors"
    CKPT = "MindSpore .ckpt"


@dataclass(frozen=True)
class WeightSource:
    """Verified weights, with what is known of where they came from."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    description: str
    """The path and its format, in words."""
    checked: str
    """What vouches for the bytes, in words."""
    encrypted: bool = False
    from_mindspore: bool = False


def kind_of(path: Path) -> Kind:
    """Tell what `path` holds from its content. Anything unknown is refused, with the reason."""
    with reading(path):
        if path.is_dir():
            return _directory_kind(path)
        if path.exists() and not path.is_file():
            raise refuse(str(path), "It is not a regular file.")
        head = _head(path)
    # First, because the length of its header may begin like any other format.
    if head[4:9] == b"\0\0\0\0{":
        return Kind.SAFETENSORS
    # The last byte is the version, which the reader judges.
    if head.startswith(encryption.MAGIC[:-1]):
        return Kind.ENCRYPTED
    if is_ckpt(head):
        return Kind.CKPT
    if head.startswith(_PICKLE_STARTS) or (head.startswith(_ZIP_START) and b"/data.pkl" in head):
        raise refuse(
            str(path),
            "It is a pickle (from torch.save or Lightning), and loading one can run any code.\n"
            "If you trust it, load it yourself and write its state dict with "
            "safetensors.torch.save_file.",
        )
    raise refuse(str(path), f"It is {'not' if head else 'empty, and so not'} {_FORMATS}.")


def stored_weights(weights: str | int | None) -> Which:
    """Narrow `weights=` to a run's own weights, and refuse an ONNX file."""
    match weights:
        case "last" | "best" | int() | None:
            return weights
    raise refuse("weights", "An ONNX file can only be run. Choose last, best or a step.")


def open_source(
    path: Path, key_file: KeyFile, which: Which = None, averaged: bool = False
) -> WeightSource:
    """Read and verify weights. `which` chooses among those of a run. Nothing is written."""
    source = _open(path, key_file, which, averaged)
    return replace(source, tensors=without_reference(source.tensors))


def _open(path: Path, key_file: KeyFile, which: Which, averaged: bool) -> WeightSource:
    kind = kind_of(path)
    if which is not None and kind is not Kind.RUN:
        reason = f"It is no run, so there is nothing for weights={which} to choose from."
        raise refuse(str(path), reason)
    with reading(path, key_file):
        match kind:
            case Kind.RUN:
                return _open_run(path, key_file, which, averaged)
            case Kind.CHECKPOINT:
                return _open_checkpoint(path, key_file)
            case Kind.SAFETENSORS:
                return _open_safetensors(path)
            case Kind.ENCRYPTED:
                return _open_encrypted(path, key_file)
            case Kind.CKPT:
                return _open_ckpt(path, key_file)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _directory_kind(path: Path) -> Kind:
    run = RunDir(path)
    if run.holds_run() or run.checkpoints.is_dir():
        return Kind.RUN
    names = [child.name for child in path.iterdir()]
    # One that has lost its manifest is a damaged checkpoint, not some other directory.
    if manifest.NAME in names or any(map(manifest.TENSOR_FILE.fullmatch, names)):
        return Kind.CHECKPOINT
    hint = " Name one of its step-N, or its run." if any(map(STEP.fullmatch, names)) else ""
    raise refuse(str(path), f"The directory is not {_FORMATS}.{hint}")


def _open_run(path: Path, key_file: KeyFile, which: Which, averaged: bool) -> WeightSource:
    run = RunDir(path)
    tensors, words = read_weights(
        run, CheckpointSpec(key_file=key_file.path), which, averaged=averaged
    )
    return WeightSource(tensors, {}, f"{path} ({words})", "the hashes match", _is_encrypted(run))


def _is_encrypted(run: RunDir) -> bool:
    patterns = (f"{run.model.name}{encryption.SUFFIX}", f"*/step-*/*{encryption.SUFFIX}")
    return any(any(run.path.glob(pattern)) for pattern in patterns)


def _open_checkpoint(path: Path, key_file: KeyFile) -> WeightSource:
    stored = manifest.read_manifest(path)
    key = encryption.optional_key(key_file.path) if stored.key_id else None
    return WeightSource(
        load(path, stored, key, MODEL).under(MODEL),
        {name: str(value) for name, value in stored.metadata.items()},
        f"{path} (checkpoint of step {stored.step})",
        "the hashes match",
        encrypted=key is not None,
    )


def _open_encrypted(path: Path, key_file: KeyFile) -> WeightSource:
    tensors, metadata = read_safetensors(path, encryption.optional_key(key_file.path))
    metadata.pop("format", None)
    description = f"{path} (encrypted safetensors)"
    return WeightSource(tensors, metadata, description, "each AES-GCM tag matches", encrypted=True)


def _open_safetensors(path: Path) -> WeightSource:
    # This checks the header against the file's size, before the whole is read.
    with safe_open(path, "numpy") as file:
        hashed = SHA256 in (file.metadata() or {})
    tensors, metadata = read_safetensors(path)
    checked = "the hash matches" if hashed else "structure only: the file has no checksum"
    if metadata.pop("format", None) != "ms":
        return WeightSource(tensors, metadata, f"{path} (safetensors)", checked)
    if (stored := metadata.pop("crc_num", None)) is not None:
        if not crc_matches(tensors, stored):
            raise Malformed("its crc_num does not match its tensors")
        checked = "the CRC matches"
    description = f"{path} (MindSpore safetensors)"
    return WeightSource(tensors, metadata, description, checked, from_mindspore=True)


def _open_ckpt(path: Path, key_file: KeyFile) -> WeightSource:
    cipher = cipher_of(_head(path))
    keys = read_keys(key_file.path, key_file.setting) if cipher and key_file.path else []
    try:
        contents, checked = read_ckpt(path, keys)
    except Malformed as error:
        raise Malformed(f"read as a MindSpore .ckpt, {error}") from None
    except KeyMismatch:
        part = "its first block" if cipher == GCM else "the file"
        wrong = f"{key_file.path} does not decrypt {path}: the key is wrong, or {part} is damaged."
        absent = f"{path} is encrypted. Name the file that holds its key."
        raise refuse(key_file.setting, wrong if keys else absent) from None
    return WeightSource(
        contents.tensors,
        contents.strings,
        f"{path} (MindSpore .ckpt{f', {cipher}' if cipher else ''})",
        checked,
        encrypted=cipher is not None,
        from_mindspore=True,
    )

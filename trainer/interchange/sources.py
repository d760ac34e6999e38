"""One way to open stored weights, whoever wrote them. Formats are told apart by content."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from trainer.checkpoint.directory import STEP
from trainer.checkpoint.format import encryption, manifest
from trainer.checkpoint.format.weights_file import (
    SHA256,
    WholeWeights,
    is_safetensors,
    read_safetensors,
)
from trainer.checkpoint.inputs import KeyFile, reading
from trainer.checkpoint.reader import load
from trainer.checkpoint.result import Which, read_weights
from trainer.errors import refuse
from trainer.interchange.mindspore.ranks.folder import RANK, is_strategy
from trainer.interchange.mindspore.ranks.job import MergedTensors, open_job
from trainer.interchange.mindspore.ranks.one_rank import refuse_a_part
from trainer.interchange.mindspore.ranks.strategy import StrategyPath
from trainer.interchange.mindspore.reader import index_ckpt, is_ckpt, mapped
from trainer.interchange.mindspore.safetensors_crc import crc_matches
from trainer.interchange.mindspore.wire import Malformed
from trainer.models.reference import without_reference
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec
from trainer.state import MODEL

_HEAD_BYTES = 512
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_ZIP_START = b"PK\x03\x04"
_FORMATS = (
    "a run, a checkpoint directory, a safetensors file, a MindSpore .ckpt or a folder of rank_N/"
)
_NO_STRATEGY = StrategyPath()


class Kind(Enum):
    """What a path of stored weights holds."""

    RUN = "run"
    CHECKPOINT = "checkpoint"
    SAFETENSORS = "safetensors"
    ENCRYPTED = "encrypted safetensors"
    CKPT = "MindSpore .ckpt"
    RANKS = "folder of MindSpore's ranks"


@dataclass(frozen=True)
class WeightSource:
    """Verified weights, with what is known of where they came from."""

    tensors: Mapping[str, Tensor]
    metadata: dict[str, str]
    description: str
    """The path and its format, in words."""
    checked: str
    """What vouches for the bytes, in words."""
    encrypted: bool = False
    from_mindspore: bool = False

    def whole_weights(self) -> WholeWeights:
        """Outline the tensors. Those of a folder of ranks are merged only as each is fetched."""
        if isinstance(self.tensors, MergedTensors):
            return self.tensors.whole_weights()
        return WholeWeights.of(self.tensors)


def kind_of(path: Path) -> Kind:
    """Tell what `path` holds from its content. Anything unknown is refused, with the reason."""
    with reading(path):
        if path.is_dir():
            return _directory_kind(path)
        if path.exists() and not path.is_file():
            raise refuse(str(path), "It is not a regular file.")
        head = _head(path)
    # First, because the length of its header may begin like any other format.
    if is_safetensors(head):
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
    reason = f"It is {'not' if head else 'empty, and so not'} {_FORMATS}."
    if is_strategy(path):
        reason += " It looks like a strategy file, which goes with a folder of rank_N."
    raise refuse(str(path), reason)


def stored_weights(weights: str | int | None) -> Which:
    """Narrow `weights=` to a run's own weights, and refuse an ONNX file."""
    match weights:
        case "last" | "best" | int() | None:
            return weights
    raise refuse("weights", "An ONNX file can only be run. Choose last, best or a step.")


def refuse_unused_strategy(path: Path, kind: Kind, strategy: StrategyPath) -> None:
    """Refuse a strategy for a source that is no folder of ranks."""
    if strategy.path is not None and kind is not Kind.RANKS:
        reason = f"It is for a folder of MindSpore's rank_N folders, which {path} is not."
        raise refuse(strategy.setting, f"{reason} Name such a folder, or leave this out.")


def open_source(
    path: Path,
    key_file: KeyFile,
    which: Which = None,
    averaged: bool = False,
    strategy: StrategyPath = _NO_STRATEGY,
) -> WeightSource:
    """Read and verify weights. `which` chooses among those of a run. Nothing is written."""
    kind = kind_of(path)
    refuse_unused_strategy(path, kind, strategy)
    if which is not None and kind is not Kind.RUN:
        reason = f"It is no run, so there is nothing for weights={which} to choose from."
        raise refuse(str(path), reason)
    with reading(path, key_file):
        match kind:
            case Kind.RANKS:
                return _open_ranks(path, strategy, key_file)
            case Kind.RUN:
                source = _open_run(path, key_file, which, averaged)
            case Kind.CHECKPOINT:
                source = _open_checkpoint(path, key_file)
            case Kind.SAFETENSORS:
                source = _open_safetensors(path)
            case Kind.ENCRYPTED:
                source = _open_encrypted(path, key_file)
            case Kind.CKPT:
                source = _open_ckpt(path, key_file)
        if source.from_mindspore:
            refuse_a_part(path, key_file, strategy.setting)
    return replace(source, tensors=without_reference(source.tensors))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _directory_kind(path: Path) -> Kind:
    run, names = RunDir(path), [child.name for child in path.iterdir()]
    # First, because a MindSpore job may keep a config.yaml of its own there.
    if any(map(RANK.fullmatch, names)) and not run.launch.exists():
        return Kind.RANKS
    if run.holds_run() or run.checkpoints.is_dir():
        return Kind.RUN
    # One that has lost its manifest is a damaged checkpoint, not some other directory.
    if manifest.NAME in names or any(map(manifest.TENSOR_FILE.fullmatch, names)):
        return Kind.CHECKPOINT
    hint = " Name one of its step-N, or its run." if any(map(STEP.fullmatch, names)) else ""
    if RANK.fullmatch(path.name):
        hint = " Name the folder that holds all the ranks."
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
    index, checked, cipher = index_ckpt(mapped(path), path, key_file)
    return WeightSource(
        {name: stored.load() for name, stored in index.tensors.items()},
        index.strings,
        f"{path} (MindSpore .ckpt{f', {cipher}' if cipher else ''})",
        checked,
        encrypted=cipher is not None,
        from_mindspore=True,
    )


def _open_ranks(path: Path, strategy: StrategyPath, key_file: KeyFile) -> WeightSource:
    job = open_job(path, strategy, key_file)
    description = f"{path} ({job.description})"
    return WeightSource(
        job.tensors, job.strings, description, job.checked, job.encrypted, from_mindspore=True
    )

"""`mode=inspect`: list and verify stored weights. It writes nothing, and a run may be live."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format.encryption import optional_key
from trainer.checkpoint.format.manifest import Manifest, read_manifest, verify_file
from trainer.checkpoint.format.tensors import dtype_name
from trainer.checkpoint.inputs import DamagedSource, KeyFile, reading
from trainer.checkpoint.reader import Reader
from trainer.checkpoint.result import Which, result_path
from trainer.config.request import Request
from trainer.errors import EXIT_DONE, InputError, Problems, RunError
from trainer.interchange.mindspore.ranks.strategy import StrategyPath
from trainer.interchange.sources import (
    Kind,
    WeightSource,
    kind_of,
    open_source,
    refuse_unused_strategy,
    stored_weights,
)
from trainer.rundir.files import read_json
from trainer.rundir.paths import RunDir
from trainer.wording import excerpt, printable

_MAX_NAME_COLUMN = 60


def inspect(request: Request) -> int:
    spec = request.spec
    target = spec.input or spec.run_dir
    assert target is not None
    path, key_file = Path(target), KeyFile(spec.checkpoint.key_file)
    kind, which = kind_of(path), stored_weights(spec.weights)
    strategy = StrategyPath(spec.strategy)
    refuse_unused_strategy(path, kind, strategy)
    try:
        if kind is Kind.RUN:
            _inspect_run(RunDir(path), key_file, which)
        elif kind is Kind.CHECKPOINT and which is None:
            _inspect_checkpoint(path, key_file)
        else:
            _show_source(open_source(path, key_file, which, strategy=strategy))
    except DamagedSource as damage:
        # To find damage is this mode's verdict, not a mistake in the command.
        raise RunError(f"{path} is damaged: {damage.clause}.") from None
    return EXIT_DONE


def _inspect_checkpoint(path: Path, key_file: KeyFile) -> None:
    with reading(path):
        manifest = read_manifest(path)
        checked = _verify(path, manifest, key_file)
    _say(f"{path} (checkpoint of step {manifest.step}: {_summary(manifest)})")
    _show_tensors({name: (t.dtype, t.shape) for name, t in manifest.tensors.items()})
    _show_pairs("tied", manifest.tied)
    _show_pairs("metadata", manifest.metadata)
    _say(f"verified: {checked}")


def _inspect_run(run: RunDir, key_file: KeyFile, which: Which) -> None:
    _say(f"{run.path} (run)")
    checkpoint_dir, problems = CheckpointDirectory(run.checkpoints), Problems()
    damaged: list[str] = []
    good = 0
    for step in checkpoint_dir.steps():
        directory = checkpoint_dir.directory(step)
        with problems.collect():
            try:
                _say(f"  {directory.name}: {_verify_step(checkpoint_dir, step, key_file)}")
                good += 1
            except DamagedSource as damage:
                # A live run may have pruned it meanwhile.
                if directory.exists():
                    _say(f"  {directory.name}: DAMAGED: {damage.clause}")
                    damaged.append(directory.name)
    for aside in checkpoint_dir.damaged():
        _say(f"  {aside.name}: set aside as damaged by an earlier launch")
        if not good:
            damaged.append(aside.name)

    source = None
    with problems.collect():
        try:
            source = _open_result(run, key_file)
        except DamagedSource as damage:
            _say(f"  result: DAMAGED: {damage.clause}")
            damaged.append("the result")
    if damaged:
        raise RunError(f"Damaged in {run.path}: {', '.join(damaged)}.")
    problems.raise_if_any()
    if which is not None:
        source = open_source(run.path, key_file, which)
    if source is not None:
        _show_source(source)


def _verify_step(checkpoint_dir: CheckpointDirectory, step: int, key_file: KeyFile) -> str:
    directory = checkpoint_dir.directory(step)
    with reading(directory):
        manifest = checkpoint_dir.manifest(step)
        return f"{_summary(manifest)}; {_verify(directory, manifest, key_file)}"


def _verify(directory: Path, manifest: Manifest, key_file: KeyFile) -> str:
    if manifest.key_id and key_file.path is None:
        for name, stored in manifest.files.items():
            verify_file(manifest.path_of(directory, name), stored)
        return "the hashes match (not decrypted: there is no checkpoint.key_file)"
    Reader(directory, manifest, optional_key(key_file.path) if manifest.key_id else None).verify()
    return "the hashes match"


def _open_result(run: RunDir, key_file: KeyFile) -> WeightSource | None:
    path = result_path(run)
    if path is None:
        if read_json(run.summary).get("status") == "finished":
            raise DamagedSource(run.path, f"the run has finished, but {run.model.name} is missing")
        _say("  result: none yet")
        return None
    try:
        kind_of(path)
    except InputError:
        raise DamagedSource(path, f"{path.name} is not a safetensors file") from None
    return open_source(path, key_file)


def _summary(manifest: Manifest) -> str:
    size = sum(file.size for file in manifest.files.values())
    contents = "whole state" if manifest.resumable else "weights only"
    contents += " in slices" if manifest.sliced else ""
    return f"{contents}, {size:,} bytes{', encrypted' if manifest.key_id else ''}"


def _show_source(source: WeightSource) -> None:
    _say(source.description)
    _show_tensors({name: (dtype_name(t.dtype), t.shape) for name, t in source.tensors.items()})
    _show_pairs("metadata", source.metadata)
    _say(f"verified: {source.checked}")


def _show_tensors(tensors: Mapping[str, tuple[str, Sequence[int]]]) -> None:
    width = min(max(map(len, tensors), default=0), _MAX_NAME_COLUMN)
    for name, (dtype, shape) in sorted(tensors.items()):
        _say(f"  {excerpt(name):<{width}}  {dtype:<4}  {list(shape)}")
    values = sum(math.prod(shape) for _, shape in tensors.values())
    _say(f"tensors: {len(tensors):,}; values: {values:,}")


def _show_pairs(title: str, pairs: Mapping[str, object]) -> None:
    if pairs:
        _say(f"{title}:")
    for name, value in sorted(pairs.items()):
        _say(f"  {excerpt(name)}: {excerpt(str(value))}")


def _say(line: str) -> None:
    print(printable(line), flush=True)

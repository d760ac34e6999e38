"""Writes the run's result, `model.safetensors`, and reads the weights that `weights=` names."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from trainer.checkpoint import mirror, reader
from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format import encryption
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.encryption import Key, optional_key
from trainer.checkpoint.format.regions import Slice
from trainer.checkpoint.format.weights_file import WholeWeights, read_safetensors, read_slices
from trainer.checkpoint.writer import Emit
from trainer.errors import RunError, refuse
from trainer.rundir.files import replacing, sync_directory
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec
from trainer.state import AVERAGE, BEST, MODEL, Snapshot

Which = Literal["last", "best"] | int | None
Weights = tuple[dict[str, Tensor], str]
"""The tensors under their plain names, and in words which they are."""
Slices = Mapping[str, Slice] | None

PREPROCESSING = "train.preprocessing"
"""The entry that tells a warm start what the inputs and outputs of a file of weights mean."""
_LONGEST_PREPROCESSING = 2**24  # with escapes it must fit in safetensors' header of 100 MB


def _paths(run: RunDir) -> tuple[Path, Path]:
    return run.model, run.encrypted_model


def result_path(run: RunDir) -> Path | None:
    """The result's file, plain or encrypted, if there is one."""
    return next((path for path in reversed(_paths(run)) if path.exists()), None)


def write_result(
    run: RunDir,
    spec: CheckpointSpec,
    tensors: Mapping[str, Tensor] | WholeWeights,
    step: int,
    emit: Emit | None = None,
    preprocessing: str = "",
) -> Path:
    """Store and mirror the result. The same arguments and key give the same bytes.

    The file carries `preprocessing`, so that a copy of it means the same outside the run.
    """
    key = optional_key(spec.key_file)
    path, other = reversed(_paths(run)) if key else _paths(run)
    weights = tensors if isinstance(tensors, WholeWeights) else WholeWeights.of(tensors)
    metadata = {"step": str(step)}
    if 0 < len(preprocessing) <= _LONGEST_PREPROCESSING:
        metadata[PREPROCESSING] = preprocessing
    header = weights.header(metadata)
    parts = weights.parts(header)
    try:
        with replacing(path) as file:
            # A salt that follows from the content repeats only where the content does.
            salt = key.fingerprint(weights.parts(header)) if key else None
            file.writelines(encryption.encrypt(parts, key, salt) if key else parts)
        other.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"The result could not be stored as {path}: {error.strerror}.") from None
    mirror.update(run, spec, emit or (lambda event, /, **fields: None))
    return path


def discard_result(run: RunDir) -> None:
    """Remove the result of a run that trains on. The mirror's goes with its next update."""
    try:
        for path in _paths(run):
            path.unlink(missing_ok=True)
        sync_directory(run.path)
    except OSError as error:
        raise RunError(f"The old result in {run.path} cannot be removed: {error}.") from None


@dataclass(frozen=True)
class _Wanted:
    key: Key | None
    prefixes: tuple[str, ...]
    """The first that a checkpoint has is read."""
    slices: Slices


def read_weights(
    run: RunDir,
    spec: CheckpointSpec,
    which: Which,
    slices: Slices = None,
    averaged: bool = False,
) -> Weights:
    """Read what `weights=` names, or `slices` of it. Nothing is written, and the run may be live.

    If `averaged`, a checkpoint's moving average stands in for its weights.
    """
    key, checkpoint_dir = optional_key(spec.key_file), CheckpointDirectory(run.checkpoints)
    if which is None and (result := _current_result(run, checkpoint_dir, key, slices)):
        return result
    prefixes = (BEST,) if which == "best" else (AVERAGE, MODEL) if averaged else (MODEL,)
    wanted = _Wanted(key, prefixes, slices)
    skipped: list[int] = []
    if isinstance(which, int):
        snapshot = _at_step(checkpoint_dir, wanted, which)
    else:
        snapshot, skipped = _newest(checkpoint_dir, wanted)
    note = "".join(f"; step {step} is damaged" for step in skipped)
    if average := snapshot.under(AVERAGE):
        return average, f"the average weights of step {snapshot.step}{note}"
    if which != "best":
        return snapshot.under(MODEL), f"the checkpoint of step {snapshot.step}{note}"
    best_step = snapshot.progress.get("best_step")
    if best_step is None or not snapshot.tensors:
        raise refuse(
            "weights=best",
            f"The run had no evaluation by step {snapshot.step}, its newest checkpoint. "
            "Use weights=last.",
        )
    return snapshot.under(BEST), f"the best weights, of step {best_step}{note}"


def result_metadata(run: RunDir, spec: CheckpointSpec) -> dict[str, str]:
    """Read the strings stored with the result. Empty if the run has none, or has trained on."""
    if not (path := result_path(run)):
        return {}
    _, metadata = read_slices(path, optional_key(spec.key_file), {})
    step, checkpoint_dir = metadata.get("step", ""), CheckpointDirectory(run.checkpoints)
    return {} if step.isdecimal() and _has_trained_on(checkpoint_dir, int(step)) else metadata


def _has_trained_on(checkpoint_dir: CheckpointDirectory, result_step: int) -> bool:
    # The result may be of an earlier, better step than the final checkpoint, which is pinned.
    newest = list(checkpoint_dir.infos().values())[-1:]
    return any(info.step > result_step and not info.pinned for info in newest)


def _current_result(
    run: RunDir, checkpoint_dir: CheckpointDirectory, key: Key | None, slices: Slices
) -> Weights | None:
    """Read the result, unless there is none or the run has trained on since."""
    if not (path := result_path(run)):
        return None
    try:
        tensors, metadata = (
            read_safetensors(path, key) if slices is None else read_slices(path, key, slices)
        )
    except Damaged as damage:
        raise Damaged(f"{damage}. weights=last or weights=best reads a checkpoint.") from None
    step = metadata.get("step", "")
    if not step.isdecimal():
        return tensors, "the run's result"
    if _has_trained_on(checkpoint_dir, int(step)):
        return None
    return tensors, f"the run's result, of step {step}"


def _at_step(checkpoint_dir: CheckpointDirectory, wanted: _Wanted, step: int) -> Snapshot:
    try:
        snapshot = _read_live(checkpoint_dir, wanted, step)
    except Damaged as damage:
        raise Damaged(f"{checkpoint_dir.directory(step)} is damaged: {damage}.") from None
    if snapshot is None:
        steps = ", ".join(map(str, checkpoint_dir.steps()))
        others = f"It has these steps: {steps}." if steps else "It has none yet."
        raise refuse(f"weights={step}", f"The run has no checkpoint of this step. {others}")
    return snapshot


def _newest(checkpoint_dir: CheckpointDirectory, wanted: _Wanted) -> tuple[Snapshot, list[int]]:
    """Read the newest good checkpoint, and list the damaged steps after it."""
    damaged: dict[int, Damaged] = {}
    while steps := [step for step in checkpoint_dir.steps() if step not in damaged]:
        try:
            if snapshot := _read_live(checkpoint_dir, wanted, steps[-1]):
                return snapshot, list(damaged)
        except Damaged as damage:
            damaged[steps[-1]] = damage
    reasons = [f"step-{step}: {damage}" for step, damage in damaged.items()]
    if reasons := reasons + [path.name for path in checkpoint_dir.damaged()]:
        raise Damaged(f"No checkpoint in {checkpoint_dir.path} is good: {'; '.join(reasons)}.")
    raise refuse("run_dir", f"{checkpoint_dir.path.parent} has no checkpoint yet.")


def _read_live(checkpoint_dir: CheckpointDirectory, wanted: _Wanted, step: int) -> Snapshot | None:
    """Read a step, or give None if it is gone. Being pruned or replaced meanwhile is no damage."""
    while step in checkpoint_dir.steps():
        manifest = None
        try:
            manifest = checkpoint_dir.manifest(step)
            names = [*manifest.tensors, *manifest.tied]
            stored = (p for p in wanted.prefixes if any(name.startswith(p) for name in names))
            prefix = next(stored, wanted.prefixes[-1])
            return reader.load(
                checkpoint_dir.directory(step), manifest, wanted.key, prefix, wanted.slices
            )
        except Damaged:
            with suppress(Damaged):
                if checkpoint_dir.manifest(step) != manifest:
                    continue
            if step in checkpoint_dir.steps():
                raise
    return None

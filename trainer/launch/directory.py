"""Choosing the directory of a run, and refusing one that holds files of the user's.

A scheduler's job may run several commands and be requeued, so there a command that names no
directory gets one that follows from its settings.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainer.config.changes import Change
from trainer.errors import InputError, RunError, refuse
from trainer.rundir.files import read_json
from trainer.rundir.logs import read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.data.mix import names_examples
from trainer.schema.run import RunSpec
from trainer.schema.shape import dotted, leaves

JOB_MARKER = ".job"
"""Holds the digest of the settings that have the directory."""

# A script may work these out anew at each start, and they change no result.
_INCIDENTAL = (
    *("mode.", "run_dir.", "time_limit.", "checkpoint.", "logging.", "hydra.", "vars."),
    *(f"parallel.{name}." for name in ("nodes", "node_rank", "rendezvous", "token_file")),
    *(f"callbacks.{name}." for name in ("mlflow", "wandb", "prometheus", "summary")),
    "callbacks.on_request_exit.",
)


def settings_digest(spec: RunSpec, *more: object) -> str:
    """Hash the settings that identify a command's run within a job.

    The data's paths are left out, as a requeued job may copy its files to another place.
    """
    settings = {
        name: value
        for key, value in leaves(spec.model_dump(mode="json"))
        if not f"{(name := dotted(key))}.".startswith(_INCIDENTAL)
        and not (names_examples(name) and isinstance(value, str))
        and value is not None
    }
    return hashlib.sha256(json.dumps([settings, *more], sort_keys=True).encode()).hexdigest()


def claim_directory(first: Path, digest: str) -> Path:
    """Claim `first` for these settings if it is free, and return their directory."""
    try:
        first.mkdir(parents=True, exist_ok=True)
        with (first / JOB_MARKER).open("a") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)  # a job's steps may start at once
            if not marker.seek(0, os.SEEK_END):
                json.dump({"settings": digest}, marker)
    except OSError as error:
        raise refuse("run_dir", f"{first} cannot be written to: {error.strerror}.") from None
    return find_directory(first, digest)


def find_directory(first: Path, digest: str) -> Path:
    """The directory of these settings: `first`, or if others have it, one named by `digest`."""
    own = first.with_name(f"{first.name}-{digest[:8]}")
    taken = read_json(first / JOB_MARKER).get("settings", digest) != digest
    return own if taken or own.exists() else first


def refuse_foreign_files(run: RunDir, spec: RunSpec, changes: Sequence[Change]) -> None:
    """Refuse to start if the run would overwrite or delete files that no run wrote."""
    cleared = _cleared_folders(run, spec)
    if not run.holds_run():
        _refuse_for_new_run(run, list(cleared.values()))
    for change in changes:
        folder = cleared.get(change.key)
        if folder and change.old is None and folder.exists() and not _was_on(run, change.key):
            raise refuse(
                change.key,
                f"It keeps its files in {folder} and deletes others there. This run did not make "
                "that folder, so move it away first.",
            )


def _cleared_folders(run: RunDir, spec: RunSpec) -> dict[str, Path]:
    """By callback, the folders from which it deletes steps that the run has not reached."""
    folders = {"summary": run.exported_tensors, "landscape": run.landscape_weights}
    return {
        f"callbacks.{name}": path for name, path in folders.items() if getattr(spec.callbacks, name)
    }


def _was_on(run: RunDir, key: str) -> bool:
    changed = (row for row in read_rows(run.events) if row.get("event") == "config_changed")
    return any(row.get("key") == key for row in changed)


def _refuse_for_new_run(run: RunDir, cleared: list[Path]) -> None:
    """Refuse a directory that has a run's file names but no config."""
    ours = [run.checkpoints, run.metrics, run.events, run.summary, run.history, run.model]
    ours += [run.encrypted_model, run.timing, run.diagnostics, run.landscape, run.sample_answers]
    ours += [run.report, *cleared]
    # A start that crashed before it wrote the config leaves these two, with one of these fields.
    early = (run.preprocessing, run.launch)
    ours += [path for path in early if not {"digests", "encrypted"} & read_json(path).keys()]
    if found := [path.name for path in ours if path.exists()]:
        raise refuse(
            "run_dir",
            f"It has {', '.join(found)} but no {run.config.name}, so it cannot be resumed, and a "
            "new run would overwrite them. Put the config back, or choose another directory.",
        )


def new_directory(name: str) -> Path:
    """Create `runs/NAME/TIME`."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = Path.cwd() / "runs" / name / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        except OSError as error:
            raise refuse("run_dir", f"{path} cannot be created: {error.strerror}.") from None
    return path


@contextlib.contextmanager
def removed_if_unused(run: RunDir, is_ours: bool) -> Iterator[None]:
    """Remove the directory that this launch made, if it fails before it has written a run."""
    try:
        yield
    except (InputError, RunError):
        with contextlib.suppress(OSError):
            own = {run.lock, run.path / JOB_MARKER}
            if is_ours and set(run.path.iterdir()) <= own:
                for file in own:
                    file.unlink(missing_ok=True)
                run.path.rmdir()
        raise

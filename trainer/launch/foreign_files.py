"""Refusing to overwrite files in a run directory that no run put there."""

from collections.abc import Sequence
from pathlib import Path

from trainer.config.request import Change
from trainer.errors import refuse
from trainer.rundir.files import read_json
from trainer.rundir.logs import read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.run import RunSpec


def refuse_foreign_files(run: RunDir, spec: RunSpec, changes: Sequence[Change]) -> None:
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
    """These callbacks clear their folders of steps that the run has not reached."""
    folders = {"summary": run.exported_tensors, "landscape": run.landscape_weights}
    return {
        f"callbacks.{name}": path for name, path in folders.items() if getattr(spec.callbacks, name)
    }


def _was_on(run: RunDir, key: str) -> bool:
    changed = (row for row in read_rows(run.events) if row.get("event") == "config_changed")
    return any(row.get("key") == key for row in changed)


def _refuse_for_new_run(run: RunDir, cleared: list[Path]) -> None:
    """A directory with no config is no run, and what a run would overwrite there is not ours."""
    ours = [run.checkpoints, run.metrics, run.events, run.summary, run.history, run.model]
    ours += [run.timing, run.diagnostics, run.landscape, run.report, *cleared]
    # A start that crashed before it wrote the config leaves these two, with one of these fields.
    early = (run.preprocessing, run.launch)
    ours += [path for path in early if not {"digests", "encrypted"} & read_json(path).keys()]
    if found := [path.name for path in ours if path.exists()]:
        raise refuse(
            "run_dir",
            f"It has {', '.join(found)} but no {run.config.name}, so it cannot be resumed, and a "
            "new run would overwrite them. Put the config back, or choose another directory.",
        )

"""`checkpoint.mirror`: a second copy of the run. Without one, every function here does nothing.

The functions leave no thread or connection behind, so a process may fork after calling them.
"""

from collections.abc import Iterable
from pathlib import Path

from trainer.checkpoint.format.manifest import StoredFile
from trainer.checkpoint.mirror.background import BackgroundUploader, report_failure
from trainer.checkpoint.mirror.operations import perform
from trainer.checkpoint.writer import Emit
from trainer.errors import InputError, RunError
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec

__all__ = [
    "BackgroundUploader",
    "check_free",
    "check_owner",
    "claim_for_sweep",
    "fetch_frozen",
    "fetch_newest",
    "recover",
    "update",
]


def recover(run: RunDir, spec: CheckpointSpec, emit: Emit) -> bool:
    """Fill a directory that holds no run from the mirror; False if that holds none either.

    A mirror that cannot be read or seems unmounted is an error, since it may hold the run.
    """
    return perform("recover", run, spec, emit)


def fetch_newest(run: RunDir, spec: CheckpointSpec, emit: Emit) -> bool:
    """Bring back the mirror's newest good state; False if it never had one."""
    return perform("fetch_newest", run, spec, emit)


def fetch_frozen(run: RunDir, spec: CheckpointSpec, name: str, stored: StoredFile) -> None:
    """Download one file of frozen tensors, or raise `RunError`."""
    perform("fetch_frozen", run, spec, lambda *_, **__: None, name=name, stored=stored.model_dump())


def check_owner(run: RunDir, spec: CheckpointSpec, emit: Emit) -> None:
    """Refuse a mirror that holds another run. One that is out of reach is only a warning."""
    try:
        perform("check", run, spec, emit)
    except RunError as error:
        report_failure(error, emit)


def check_free(parent: Path, spec: CheckpointSpec, emit: Emit) -> None:
    """Run `check_owner` for a new run, before it is given a directory in `parent`."""
    check_owner(RunDir(parent / ".new"), spec, emit)


def claim_for_sweep(points: Iterable[CheckpointSpec]) -> None:
    """Create the folder in which the mirrors of these points lie, or refuse it as a run would."""
    for folder in {spec.mirror.rpartition("/")[0] for spec in points if spec.mirror}:
        spec = CheckpointSpec(mirror=folder or "/")
        perform("claim_for_sweep", RunDir(Path()), spec, lambda event, /, **fields: None)


def update(run: RunDir, spec: CheckpointSpec, emit: Emit) -> None:
    """Bring the mirror up to date now. A failure is only a warning."""
    try:
        perform("upload", run, spec, emit)
    except (RunError, InputError) as error:
        report_failure(error, emit)

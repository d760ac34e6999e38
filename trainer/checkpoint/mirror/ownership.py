"""`mirror.json`, in the run and in its mirror: whose mirror it is."""

import io
import shlex
import uuid

from pydantic import BaseModel, ValidationError

from trainer.checkpoint.mirror.remote import SUBJECT, Remote
from trainer.errors import InputError, refuse
from trainer.rundir.files import write_json
from trainer.rundir.paths import SWEEP_MARKER, RunDir

NAME = "mirror.json"


class Owner(BaseModel):
    """The run that a mirror belongs to."""

    run_id: str
    directory: str
    """Where the run was when it last wrote to the mirror."""

    def lives_outside(self, run: RunDir) -> bool:
        """Whether the run is still there, and so `run` is not its successor."""
        home = RunDir(self.directory)
        return (
            home.path.resolve() != run.path.resolve()
            and home.holds_run()
            and _run_id(home) == self.run_id
        )


def _run_id(run: RunDir) -> str | None:
    try:
        return Owner.model_validate_json((run.path / NAME).read_bytes()).run_id
    except (OSError, ValidationError):
        return None


def read_owner(remote: Remote, run: RunDir) -> Owner | None:
    """Read whose mirror it is; None if it is free. Refuses one that `run` could never use."""
    if remote.is_inside(run.path):
        raise refuse(SUBJECT, f"{remote} would be lost with the run directory. Name another.")
    names = remote.names("")
    if not names and (reason := remote.why_unavailable()):
        # For a run that has had its mirror, this is an outage. Any other could be a lost run.
        raise OSError(reason) if _run_id(run) else refuse(SUBJECT, reason)
    if NAME not in names:
        if run.config.name in names or run.checkpoints.name in names:
            raise _taken(remote, None)
        return None
    try:
        owner = Owner.model_validate_json(next(remote.chunks(NAME), b""))
    except ValidationError:
        raise refuse(SUBJECT, f"{NAME} in {remote} is damaged.") from None
    if owner.lives_outside(run) or (run.holds_run() and _run_id(run) != owner.run_id):
        raise _taken(remote, owner)
    return owner


def check(remote: Remote, run: RunDir) -> None:
    """Refuse a mirror that holds a run, unless that is `run`."""
    owner = read_owner(remote, run)
    if owner and owner.run_id != _run_id(run) and run.config.name in remote.names(""):
        raise _taken(remote, owner)


def claim(remote: Remote, run: RunDir) -> None:
    """Make the mirror that of `run`, unless it is another's."""
    recorded = read_owner(remote, run)
    run_id = _run_id(run)
    if recorded and recorded.run_id != run_id:
        raise _taken(remote, recorded)
    owner = Owner(run_id=run_id or uuid.uuid4().hex, directory=str(run.path.resolve()))
    if owner != recorded:
        adopt(run, owner)
        remote.put(NAME, io.BytesIO(owner.model_dump_json().encode()))


def claim_for_sweep(remote: Remote) -> None:
    """Leave a file in the folder of a sweep's mirrors, which would else look unmounted to them."""
    if not remote.names(""):
        if reason := remote.why_unavailable():
            raise refuse(SUBJECT, reason)
        remote.put(SWEEP_MARKER, io.BytesIO())


def adopt(run: RunDir, owner: Owner) -> None:
    """Record in `run` that it is the mirror's owner."""
    write_json(run.path / NAME, owner.model_dump())


def _taken(remote: Remote, owner: Owner | None) -> InputError:
    whose = f"the run in {owner.directory}" if owner else "another run"
    way_out = "Give each run a mirror of its own."
    if owner and not RunDir(owner.directory).holds_run():
        way_out += f" To get that run back, add run_dir={shlex.quote(owner.directory)}"
    return refuse(SUBJECT, f"{remote} holds {whose}. {way_out}")

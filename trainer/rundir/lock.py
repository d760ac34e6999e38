"""One `fit` at a time in a run directory."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from trainer.errors import refuse
from trainer.rundir.paths import RunDir


@contextmanager
def locked(run: RunDir) -> Iterator[None]:
    """Create the directory and hold its lock, which the kernel frees when this process dies."""
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        file = run.lock.open("a")
    except OSError as error:
        raise refuse("run_dir", f"{run.path} cannot be written to: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refuse(
                "run_dir", "Another train command is training this run. Stop it, or wait for it."
            ) from None
        except OSError as error:
            raise refuse("run_dir", f"Its file system cannot lock: {error.strerror}.") from None
        yield

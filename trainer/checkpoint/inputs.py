"""Reading stored files that the user names, so that a failure is reported as bad input."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from trainer.checkpoint.format.damage import Damaged
from trainer.errors import InputError, Problem, RunError, refuse
from trainer.wording import excerpt


@dataclass(frozen=True)
class KeyFile:
    """The path of a key file, if any, and the setting to name in an error."""

    path: str | None
    setting: str = "checkpoint.key_file"
    """The config key that names the file, or would."""


class DamagedSource(InputError):
    """An input is in a known format, but its bytes are not what was written."""

    def __init__(self, path: Path, clause: str) -> None:
        self.clause = excerpt(clause, limit=1000).removesuffix(".")
        super().__init__(Problem(str(path), f"It is damaged: {self.clause}."))


@contextmanager
def reading(path: Path, key_file: KeyFile | None = None) -> Iterator[None]:
    """Turn what any reader raises into an `InputError` that names `path` or the key's setting."""
    try:
        yield
    except (Damaged, SafetensorError) as error:
        raise DamagedSource(path, str(error)) from None
    except RunError as error:
        raise refuse(str(path), str(error)) from None
    except OSError as error:
        raise refuse(str(path), f"It cannot be read: {error.strerror or error}.") from None
    except InputError as error:
        # Our own readers speak of the settings of the run that they belong to.
        names = {"run_dir": str(path)}
        if key_file:
            names["checkpoint.key_file"] = key_file.setting
        if not any(problem.subject in names for problem in error.problems):
            raise
        raise InputError(
            *(Problem(names.get(p.subject, p.subject), p.reason) for p in error.problems)
        ) from None

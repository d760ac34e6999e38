"""Finds the C++ compiler, and runs a build so that one failure does not end it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.rundir.paths import cache_directory


def compiler() -> str:
    name = os.environ.get("CXX", "g++")
    if shutil.which(name) is None:
        raise FileNotFoundError(f"no C++ compiler ({name}) is installed")
    return name


def compiler_failure(output: str) -> RuntimeError:
    """Make an error from the line of the compiler's `output` that says most."""
    errors = [line for line in output.splitlines() if "error" in line]
    reason = errors[0] if errors else output or "it was killed, or ended without a word"
    return RuntimeError(f"{compiler()} failed: {reason}")


def build_with_retries(build: Callable[[Path], bytes]) -> bytes:
    """Call `build` until it succeeds, each time with a scratch folder in another place.

    The compiler may have been killed, or a disk be full. `NotImplementedError` is final.
    """
    failures = []
    for place in (None, cache_directory("compiled"), Path()):
        try:
            with tempfile.TemporaryDirectory("", "train-", place and place.absolute()) as scratch:
                return build(Path(scratch))
        except NotImplementedError:
            raise
        except Exception as error:
            failures.append(error)
    raise failures[0]


@contextlib.contextmanager
def temporary_files_in(scratch: Path) -> Iterator[None]:
    """Put the compiler's temporary files and Inductor's cache in a scratch folder.

    Nothing checks that cache for damage, and we have no use for it.
    """
    from unittest import mock

    variables = dict.fromkeys(["TMPDIR", "TORCHINDUCTOR_CACHE_DIR"], str(scratch))
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(tempfile, "tempdir", str(scratch)),
    ):
        yield

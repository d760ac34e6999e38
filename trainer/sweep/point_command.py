"""A checked point, as the command that trains it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from trainer.config.library import Library
from trainer.config.references import escaped
from trainer.modes.dispatch import run_command
from trainer.rundir.paths import RunDir
from trainer.sweep.grammar import quoted

LOG = "train.log"


def run_dir_word(path: Path) -> str:
    """The argument `run_dir=PATH`, escaped so that the path stays as it is."""
    return f"run_dir={quoted(escaped(str(path)))}"


@dataclass(frozen=True)
class PointCommand:
    """All that a fork or a submitted job needs to train one point."""

    words: tuple[str, ...]
    library: Library
    """With the recipes and options as they were when the sweep was checked."""
    path: Path
    """The point's directory."""

    @property
    def run(self) -> RunDir:
        return RunDir(self.path)

    def train(self) -> int:
        """Make this process, which is a fork, the point's `train` command."""
        os.chdir(self.library.home)
        self.path.mkdir(exist_ok=True)
        log = (self.path / LOG).open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = log
        return run_command(
            [*self.words, run_dir_word(self.path)], self.library.home, self.library.files
        )

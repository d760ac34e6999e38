"""The weights along the run's path: at which steps they are kept, and their files."""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from trainer.checkpoint.format import encryption
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.weights_file import encode_weights, read_safetensors
from trainer.engine.timeline import Timeline
from trainer.errors import InputError
from trainer.rundir.files import replacing
from trainer.schema.callbacks.recorders import LandscapeSpec

_NAME = re.compile(r"step-(\d+)\.safetensors(\.enc)?")


class TrajectoryStore:
    """Keeps the weights of some steps as files, encrypted if the run has a key."""

    def __init__(self, directory: Path, key_file: str | None) -> None:
        self.directory = directory
        self.grids = directory / "grids.json"
        """What is done so far of surfaces that are still being worked out."""
        self._key_file = key_file

    def keep(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        key, plain = encryption.optional_key(self._key_file), self._plain_path(step)
        paths = [plain, encryption.encrypted_path(plain)]
        path, other = reversed(paths) if key else paths
        parts = encode_weights(tensors, {"step": str(step)})
        self.directory.mkdir(exist_ok=True)
        other.unlink(missing_ok=True)
        with replacing(path) as file:
            file.writelines(encryption.encrypt(parts, key) if key else parts)

    def read(self, step: int) -> dict[str, Tensor] | None:
        """Read a step's weights. None if they are absent, damaged or under another key."""
        plain = self._plain_path(step)
        path = plain if plain.exists() else encryption.encrypted_path(plain)
        try:
            return read_safetensors(path, encryption.optional_key(self._key_file))[0]
        except (Damaged, InputError):
            return None

    def thin_to(self, steps: Container[int]) -> None:
        """Remove the weights of all other steps."""
        for path in self.directory.glob("*step-*"):
            match = _NAME.fullmatch(path.name)
            if path.suffix == ".partial" or (match and int(match[1]) not in steps):
                path.unlink(missing_ok=True)

    def erase(self) -> None:
        with suppress(OSError):
            self.thin_to(())
            self.directory.rmdir()

    def _plain_path(self, step: int) -> Path:
        return self.directory / f"step-{step}.safetensors"


@dataclass(frozen=True)
class TrajectorySteps:
    """Chooses the steps whose weights are kept, from the config alone, so no resume changes it."""

    spec: LandscapeSpec
    timeline: Timeline
    may_end_early: bool

    @property
    def intervals(self) -> list[list[int]]:
        """Each listed interval's steps."""
        return [[self.step_of(point) for point in points] for points in self.spec.listed]

    def step_of(self, point: int) -> int:
        """Convert a listed point to a step. Unlike `end_of_epoch`, it holds before a resume too."""
        return point * (self.timeline.steps_per_epoch if self.spec.unit == "epochs" else 1)

    def up_to(self, step: int) -> set[int]:
        """Return the steps that are still wanted once the run has reached `step`."""
        if self.spec.intervals:
            return {stop for steps in self.intervals for stop in steps if stop <= step}
        return set(range(0, step + 1, self._stride(step)))

    def next_after(self, step: int) -> int | None:
        if self.spec.intervals:
            return min((s for steps in self.intervals for s in steps if s > step), default=None)
        stride = self._stride(step + 1)
        return (step // stride + 1) * stride

    def _stride(self, step: int) -> int:
        """Choose a power of two, so that a longer run wants only steps that a shorter one kept."""
        horizon = self.timeline.last_step
        if self.may_end_early:
            horizon = max(step, min(horizon, self.timeline.steps_per_epoch))
        return 1 << (horizon // self.spec.points).bit_length()

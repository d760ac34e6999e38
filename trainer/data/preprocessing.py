"""What was fitted on the training split: all it takes to feed the model and read its outputs."""

import hashlib
import json
from pathlib import Path
from typing import Final, Literal, Self

from pydantic import ValidationError

from trainer.data.table.features import TableFeatures
from trainer.data.labels import ClassLabel, Label, NumberLabel
from trainer.data.saved import Saved
from trainer.errors import refuse
from trainer.rundir.files import write_json

FORMAT: Final = 1


class Preprocessing(Saved):
    """`features`, its encoders and `label` are tagged by `type`: a new kind is a new tag."""

    format: Literal[1] = FORMAT
    features: TableFeatures
    label: Label
    task_reason: str
    digests: dict[str, str]
    """By config key, a hash of the examples that it gave."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.features.shape

    @property
    def task_type(self) -> Literal["classification", "regression"]:
        return self.label.type

    @property
    def classes(self) -> list[str] | None:
        return self.label.classes if isinstance(self.label, ClassLabel) else None

    @property
    def target_mean(self) -> float:
        return self.label.mean if isinstance(self.label, NumberLabel) else 0.0

    @property
    def target_scale(self) -> float:
        return self.label.scale if isinstance(self.label, NumberLabel) else 1.0

    @property
    def fingerprint(self) -> str:
        """Equal for two runs that see the same examples in the same splits."""
        return hashlib.sha256(json.dumps(self.digests, sort_keys=True).encode()).hexdigest()

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise refuse(str(path), f"The file cannot be read: {error.strerror}.") from None

    @classmethod
    def parse(cls, text: str | bytes, source: str) -> Self:
        """From JSON. `source` names its file in messages."""
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            faults = error.errors()
        for fault in faults:
            if fault["loc"] == ("format",):
                raise refuse(
                    source,
                    f"The preprocessing has format {fault['input']!r}, and this version of train "
                    f"reads format {FORMAT}. Use the version that wrote it, or a later one.",
                )
        where = ".".join(map(str, faults[0]["loc"])) or "the JSON"
        raise refuse(source, f"The preprocessing is damaged at {where}: {faults[0]['msg']}.")

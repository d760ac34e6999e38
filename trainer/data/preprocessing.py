"""What was fitted on the training split: all it takes to feed the model and read its outputs."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, ValidationError

from trainer.data.arrays.features import ArraysFeatures
from trainer.data.images.features import ImagesFeatures
from trainer.data.labels import ClassLabel, Label, NumberLabel
from trainer.data.saved import Saved
from trainer.data.table.features import TableFeatures
from trainer.data.table.multilabel import MultiLabel
from trainer.data.text.features import TextFeatures
from trainer.data.text.label import NextToken
from trainer.errors import refuse
from trainer.rundir.files import write_json
from trainer.signature import INPUTS, DataInfo, Signature, Target, TokenInputs
from trainer.signature import Field as ExampleField

FORMAT: Final = 2


class Preprocessing(Saved):
    """`features`, its encoders and `label` are tagged by `type`: a new kind is a new tag."""

    format: Literal[1, 2] = FORMAT
    """A field that format 1 lacks has a default that means what format 1 did."""
    features: Annotated[
        TableFeatures | ImagesFeatures | TextFeatures | ArraysFeatures, Field(discriminator="type")
    ]
    label: Annotated[Label | MultiLabel | NextToken, Field(discriminator="type")]
    task_reason: str
    digests: dict[str, str]
    """By config key, a hash of the examples that it gave."""
    copies_together: bool = False
    """Whether the random split keeps the copies of an example in one set."""
    compared_columns: dict[str, str] = Field(default_factory=dict)
    """The columns in which a table's copies are equal, each with the type of its encoder."""
    examples: int = 0
    """In the training split."""
    class_counts: list[int] = Field(default_factory=list)
    """The training examples of each class, or for a language model how often each token comes."""
    blueprint: dict[str, Any] = Field(default_factory=dict)
    """What the model's own `design` made of this data."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.features.inputs.shape

    @property
    def info(self) -> DataInfo:
        """The data as a task sees it."""
        inputs, classes = self.features.inputs, self.classes or ()
        padded = isinstance(inputs, TokenInputs) and inputs.padding is not None
        shapes = {"multilabel": (len(classes),), "language_model": inputs.shape}
        target = Target(
            kind=self.task_type,
            shape=shapes.get(self.task_type, ()),
            classes=classes,
            counts=self.class_counts,
            vocabulary=self.vocabulary or 0,
            mean=self.target_mean,
            scale=self.target_scale,
            centre=self.target_mean,
        )
        fields = {INPUTS: ExampleField(inputs.shape, inputs.dtype, padded)}
        return DataInfo(fields, target, examples=self.examples)

    @property
    def signature(self) -> Signature:
        """The data as a model sees it."""
        target = self.info.target
        kind, width = (target.kind, target.width) if target else ("none", 0)
        return Signature(self.features.inputs, kind, width, self.examples)

    @property
    def task_type(self) -> str:
        return self.label.type

    @property
    def classes(self) -> list[str] | None:
        return self.label.classes if isinstance(self.label, ClassLabel | MultiLabel) else None

    @property
    def target_mean(self) -> float:
        return self.label.mean if isinstance(self.label, NumberLabel) else 0.0

    @property
    def target_scale(self) -> float:
        return self.label.scale if isinstance(self.label, NumberLabel) else 1.0

    @property
    def vocabulary(self) -> int | None:
        return self.label.vocabulary if isinstance(self.label, NextToken) else None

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
                    f"reads formats up to {FORMAT}. Use the version that wrote it, or a later one.",
                )
        where = ".".join(map(str, faults[0]["loc"])) or "the JSON"
        raise refuse(source, f"The preprocessing is damaged at {where}: {faults[0]['msg']}.")

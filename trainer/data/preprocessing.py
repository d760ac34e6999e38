"""What was fitted on the training split: all it takes to feed the model and read its outputs."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, ValidationError, model_validator

from trainer.data.columns.array import ArraysFeatures
from trainer.data.columns.base import Shown
from trainer.data.columns.chat import ChatFeatures, Preference
from trainer.data.columns.fields import FieldsFeatures
from trainer.data.columns.image import ImagesFeatures
from trainer.data.columns.labels import ClassLabel, NumberLabel
from trainer.data.columns.mask import MaskLabel
from trainer.data.columns.multilabel import MultiLabel
from trainer.data.columns.sentences import SentenceFeatures
from trainer.data.columns.seq2seq import Seq2SeqFeatures, WrittenLabel
from trainer.data.columns.series import SeriesFeatures, SeriesLabel
from trainer.data.columns.several_labels import SeveralLabels
from trainer.data.columns.table import TableFeatures
from trainer.data.columns.tags import Tags
from trainer.data.columns.text_pairs import PairLabel, TextPairsFeatures
from trainer.data.columns.tokens import NextToken, TextFeatures
from trainer.data.migration import migrated
from trainer.data.saved import CURRENT_RULES, FileRules, Saved
from trainer.data.sources import Arrays
from trainer.errors import refuse
from trainer.rundir.files import write_json
from trainer.signature import DataInfo, Decision, Signature

FORMAT: Final = 2

AnyLabel = (
    ClassLabel
    | NumberLabel
    | MultiLabel
    | SeveralLabels
    | MaskLabel
    | Tags
    | PairLabel
    | SeriesLabel
    | NextToken
    | Preference
    | WrittenLabel
)


class Preprocessing(Saved):
    """The contents of `preprocessing.json`. Its parts are tagged by `type`."""

    format: Literal[2] = FORMAT
    features: Annotated[
        TableFeatures
        | ImagesFeatures
        | TextFeatures
        | SentenceFeatures
        | TextPairsFeatures
        | ChatFeatures
        | Seq2SeqFeatures
        | ArraysFeatures
        | SeriesFeatures
        | FieldsFeatures,
        Field(discriminator="type"),
    ]
    label: Annotated[AnyLabel, Field(discriminator="type")] | None
    task_reason: str
    weight: str | None = None
    """The column or array of the examples' weights."""
    digests: dict[str, str]
    """By config key, a hash of the examples that it gave."""
    file_rules: FileRules = CURRENT_RULES
    copies_together: bool = False
    """Whether the random split keeps the copies of an example in one set."""
    folds: int = 0
    """Their number under `data.fold=all`, and otherwise 0."""
    examples: int = 0
    """In the training split."""
    class_counts: list[int] = Field(default_factory=list)
    """The training examples of each class, or for a language model how often each token comes."""
    decision: Decision | None = None
    """Under `task.threshold`. It goes with weights, so only a result and an export have it."""
    blueprint: dict[str, Any] = Field(default_factory=dict)
    """The model's, and only stored here: nothing in this package reads or writes it."""

    @model_validator(mode="after")
    def _has_a_sound_decision(self) -> Self:
        if (own := self.decision) and not (0 < own.threshold < 1 and own.positive in (None, 0, 1)):
            raise ValueError("the threshold is no probability of one of two classes")
        return self

    @property
    def info(self) -> DataInfo:
        """The data as a task sees it."""
        features, target = self.features, None
        if self.label:
            target = self.label.target(features.inputs)
            target = replace(target, field=features.target_field, counts=self.class_counts)
            target = replace(target, decision=self.decision)
        weight = self.weight and features.weight_field
        extras = self.label.extra_fields if self.label else ()
        return DataInfo(features.fields, target, weight, self.examples, self.folds, extras=extras)

    @property
    def signature(self) -> Signature:
        """The data as a model sees it."""
        width = target.width if (target := self.info.target) else 0
        heads = tuple((head.kind, head.width) for head in target.heads.values()) if target else ()
        inputs = self.features.inputs
        kind = "language_model" if self.label_kind == "preference" else self.label_kind
        levels = tuple(target.quantiles) if target else ()
        return Signature(
            inputs, kind, width, self.examples, heads=heads, folds=self.folds, levels=levels
        )

    @property
    def label_kind(self) -> str:
        """The `Target.kind`, or `none`."""
        return self.label.type if self.label else "none"

    @property
    def classes(self) -> list[str] | None:
        return list(target.classes) or None if (target := self.info.target) else None

    def show(self, examples: Arrays) -> Shown:
        """Turn encoded examples back into text. Pictures give only their labels."""
        shown: Shown = []
        target, weight = self.features.target_field, self.features.weight_field
        labels = list(map(self.label.show, examples[target])) if self.label else [None]
        if None not in labels:
            shown.append(("label", list(map(str, labels))))
        if self.weight:
            shown.append(("weight", [f"{each:.6g}" for each in examples[weight]]))
        return shown + self.features.show(examples)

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
        """Read JSON of any known format. `source` names its file in messages."""
        try:
            return cls.model_validate_json(migrated(text))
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

"""`checkpoint`: when and how the state is saved."""

from typing import Literal

from pydantic import Field

from trainer.schema.base import Count, Natural, PathText, Spec
from trainer.schema.interval import Duration, Every, Interval


class CheckpointSpec(Spec):
    """Saving. A run also saves when it stops and when it finishes."""

    every: Every | None = Interval(60, "seconds")
    """Steps, epochs or time between saves. `null` saves only at the end."""

    keep: Count = 3
    """How many of the newest checkpoints are kept."""

    keep_every: Duration | None = None
    """Also keep older checkpoints that were saved at least this long apart."""

    best: Natural = 0
    """Also keep the checkpoints of this many best evaluations, by `objective`."""

    background: Literal["none", "thread", "process"] = "thread"
    """Where a checkpoint is written while training goes on."""

    weights_only: bool = False
    """Leave the optimizer out of periodic saves. Only a stop's or the final one then resumes."""

    deduplicate: bool = False
    """Do not write unchanged tensors or blocks again. Checkpoints then share files, and damage."""

    key_file: PathText | None = None
    """A file of 32 bytes, raw or hex, that encrypts stored tensors and preprocessing (AES-GCM)."""

    mirror: PathText | None = None
    """A second directory or an fsspec URL, from which a lost run directory is resumed."""

    metadata: dict[str, str | bool | int | float] = Field(default_factory=dict)
    """Your own names and values, stored unencrypted in each checkpoint's manifest."""

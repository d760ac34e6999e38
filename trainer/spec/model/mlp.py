"""`model`: the network."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.spec.base import Count, Natural, PathText, Role, Spec, Text


class RenameSpec(Spec):
    """Another name for some of the file's tensors."""

    old: Text
    """Whole parts of a dotted name: `fc1` is in `fc1.bias`, but not in `fc10.bias`."""

    new: Text
    """What takes their place."""


class InitFromSpec(Spec):
    """Weights to start from. `init_from: FILE` is short for `init_from.path`.

    The rules apply in the order below, and each must match a tensor.
    """

    path: PathText
    """A run, a checkpoint, a safetensors file or a MindSpore `.ckpt`. A resume does not read it."""

    weights: Literal["last", "best"] | Natural | None = None
    """Which weights of a run. By default, its result."""

    key_file: Annotated[PathText | None, Role.NEUTRAL] = None
    """The key of an encrypted source. By default, `checkpoint.key_file`."""

    strict: bool = True
    """Refuse a tensor that is missing, unexpected or of another shape. If false, report it."""

    include: list[Text] = Field(default_factory=list)
    """Patterns (`fc1.*`) of the file's names to take. By default, all."""

    exclude: list[Text] = Field(default_factory=list)
    """Patterns of the file's names to leave out."""

    strip_prefix: Text | None = None
    """Removed from the names that start with it, such as `backbone.`."""

    rename: list[RenameSpec] = Field(default_factory=list)
    """Replacements in the names, applied one after another."""

    add_prefix: Text | None = None
    """Put before every name."""


class MlpSpec(Spec):
    """Dense layers `fc1`, `fc2`, ... The first and last widths come from the data."""

    type: Literal["mlp"] = "mlp"

    hidden: list[Annotated[Count, Field(le=2**20)]] = Field(default=[256, 128], max_length=1000)
    """The width of each hidden layer. `[]` is a linear model."""

    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of each hidden layer's outputs that is zeroed in training."""

    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    """Applied after each hidden layer."""

    norm: Literal["none", "layer", "batch"] = "none"
    """Normalization before each activation. `batch` sees one micro-batch at a time."""

    freeze: list[Text] = Field(default_factory=list)
    """Patterns (`fc1.*`) of parameters that training leaves as they are."""

    init_from: InitFromSpec | None = None


ModelSpec = MlpSpec

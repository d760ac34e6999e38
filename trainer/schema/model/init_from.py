"""`model.init_from`: weights to start from."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Natural, PathText, Role, Spec, Text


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
    """A run, a checkpoint, a safetensors file, or MindSpore's `.ckpt` or folder of `rank_N/`.

    A resume does not read it.
    """

    strategy: PathText | None = None
    """MindSpore's strategy file, or a folder of them, for a `path` that holds `rank_N/`."""

    continue_job: bool = False
    """Go on with a MindSpore job: its optimizer's state, step and loss scale come along.

    `steps` and `epochs` then count from the job's beginning.
    """

    weights: Literal["last", "best"] | Natural | None = None
    """Which weights of a run. By default, its result."""

    key_file: Annotated[PathText | None, Role.NEUTRAL] = None
    """The key of an encrypted source. By default, `checkpoint.key_file`."""

    strict: bool = True
    """Refuse a tensor that is missing, unexpected or of another shape. If false, report it."""

    align: bool = True
    """Keep the scales of a source that is a run, and match its columns, categories, tokens and
    classes by name. If false, the preprocessing is fitted afresh and tensors load as they are."""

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

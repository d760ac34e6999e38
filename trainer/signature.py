"""Describes the data to models and tasks, which know nothing else of the `data` package."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

INPUTS, TARGET, WEIGHT = "inputs", "target", "weight"
"""The fields of every built-in kind of data. A user's dataset of mappings names its own."""
POSITIONS = "positions"
"""The field of packed tokens: each one's place in its own conversation, which starts at 0."""
WORD_STARTS = "word_starts"
"""The field of tagged sentences that says which tokens are the first of a word."""
MOST_PAIRS_IN_A_ROW = 32
"""Of packed preferences."""
REFERENCE_LOG_PROBS = "reference_log_probs"
"""The output that has the targets' log-probabilities under the model that a run started from."""
SIZE = "size"
"""The field with each picture's own height and width, where the target is a mask."""
OWN_MASK = "own_mask"
"""The field of a scored example that has its classes at that size, compressed by zlib."""
UNLABELLED = 255
"""The class of a pixel that has none."""
PNG_URL = "data:image/png;base64,"
"""How a predicted mask begins."""
SCALE = "scale"
"""The field with the mean, the deviation and the naive error of an example's series."""
FOLD = "fold"
"""The field that says which fold an example is in, where one run trains every fold."""
FOLD_MEMBER = "fold_member"
"""The keyword with which a bag, which has a member for each fold, is called as one member."""
BY_FOLD = "by_fold"
"""The output of a bag in training: a list by member, or outputs of `[examples, members, ...]`."""
MEMBERS = "members"
"""The output of an ensemble in training, `[examples, members, outputs]`: each has its own loss."""


@dataclass(frozen=True)
class Field:
    """One named part of an example."""

    shape: tuple[int, ...]
    dtype: str
    padded: bool = False
    """Its first axis ends in padding, and is cut to the length of each batch."""
    usual_length: int | None = None
    """What that axis was cut to in training, if later examples may be far longer."""
    cuts: tuple[tuple[int, int], ...] = ()
    """Where padded fields differ in length: each length of a batch, with this field's own."""

    def length_in(self, batch_length: int) -> int:
        """What a padded field is cut to."""
        return dict(self.cuts).get(batch_length, batch_length)


@dataclass(frozen=True)
class Decision:
    """The probability above which a trained model predicts a class."""

    threshold: float
    positive: int | None = None
    """Of two classes, the number of the one that it is about."""
    chosen_by: str | None = None
    """The metric that chose it on validation, unless it was set."""


@dataclass(frozen=True)
class TagRole:
    """What a word's tag says of entities."""

    entity: int
    """The number of its type, or -1 outside of any entity."""
    joins: bool
    """Whether it goes on with an open entity of that type, as `I-` and `E-` do."""
    is_open: bool
    """Whether the next word may go on with it, as after `B-` and `I-`."""

    @property
    def code(self) -> int:
        """All three as one number from 0, as a tensor can hold it."""
        return 4 * (self.entity + 1) + 2 * self.joins + self.is_open

    @staticmethod
    def parts_of(codes: Any) -> tuple[Any, Any, Any]:
        return codes // 4 - 1, codes & 2 > 0, codes & 1 > 0


@dataclass(frozen=True)
class MaskStyle:
    """How the training masks store their classes, so that predicted ones can do the same."""

    mode: str
    """As Pillow names it."""
    pixels: Sequence[int] | Sequence[Sequence[int]]
    """Of each class: its level or index, or its red, green and blue."""
    palette: Sequence[int] = ()
    """The red, green and blue of each index in turn."""
    background: int | None = None


@dataclass(frozen=True)
class Target:
    """What a task is told about the label."""

    kind: str
    """The `task.type` that suits it, such as `classification`, `multi` or `language_model`."""
    field: str = TARGET
    shape: tuple[int, ...] = ()
    """Of one example's target."""
    classes: Sequence[str] = ()
    counts: Sequence[int] = ()
    """How often each class or token comes in the training split. Empty if it is not known."""
    vocabulary: int = 0
    mean: float = 0.0
    scale: float = 1.0
    """A numeric target is `(label - mean) / scale`."""
    centre: float = 0.0
    """The mean of the training labels, whether or not they are scaled."""
    season: int = 1
    """Of a forecast: the steps after which its series' pattern repeats."""
    decision: Decision | None = None
    masks: MaskStyle | None = None
    quantiles: Mapping[float, float] = dataclasses.field(default_factory=dict)
    """If a number is predicted by quantiles: by ascending level, those of the training labels."""
    roles: Sequence[TagRole] = dataclasses.field(default=(), kw_only=True)
    """Of each class, if the classes are tags that mark entities."""
    heads: Mapping[str, "Target"] = dataclasses.field(default_factory=dict)
    """Of several labels, each by its name. Their targets lie side by side, with NaN where one is
    missing, and so do their outputs. `counts` has for each its examples, and then its classes'."""

    @property
    def width(self) -> int:
        """The size of the last layer of a model that predicts it."""
        if self.heads:
            return sum(head.width for head in self.heads.values())
        numbers = math.prod(self.shape) * max(1, len(self.quantiles))
        return self.vocabulary or len(self.classes) or numbers


@dataclass(frozen=True)
class DataInfo:
    """What a task is told about the data: the role of each field."""

    inputs: Mapping[str, Field]
    """Every field but the target and the weight."""
    target: Target | None
    weight: str | None = None
    """The field with each example's weight, if there is one."""
    examples: int = 0
    """In the training split."""
    folds: int = 0
    """Their number under `data.fold=all`, where training batches have the field `FOLD`. Else 0."""
    extras: Sequence[str] = ()
    """Further fields that the task reads where a batch has them, and that no model gets."""

    def fields_to_answer(self, present: Mapping[str, Field]) -> dict[str, Field]:
        """Those of the `present` fields that a task's `answer` gets."""
        inputs = {name: each for name, each in self.inputs.items() if name in present}
        return inputs | {name: present[name] for name in self.extras if name in present}


@dataclass(frozen=True)
class ArrayInputs:
    """Numbers that are fed as they are."""

    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True, kw_only=True)
class SeriesInputs(ArrayInputs):
    """A history as `[2, context]`: standardized values, and 1 where one is known or else 0.

    A missing value repeats the latest known one, and is 0 if none came before it.
    """

    horizon: int
    season: int


@dataclass(frozen=True)
class Block:
    """The inputs that one column of a table became."""

    kind: Literal["number", "flag", "category", "embedding", "words", "image"]
    """`number`: standardized values. `flag`: zeros and ones. `category`: one-hot."""
    width: int
    shape: tuple[int, ...] = field(default=(), kw_only=True)
    """Of an `image`: the channels, height and width of its standardized pixels."""
    rows: int = field(default=0, kw_only=True)
    """Of an `embedding`'s table. Its one input is an id's row, or 0 for an unknown id."""


@dataclass(frozen=True)
class TableInputs:
    """One row of float32 per example: its blocks, side by side."""

    blocks: tuple[Block, ...]
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(block.width for block in self.blocks),)


@dataclass(frozen=True)
class ImageInputs:
    """Pixels from 0 to 255. The model scales them, and crops and flips them in training."""

    shape: tuple[int, int, int]
    """Channels, height and width."""
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    """Per channel, of the training split's pixels over 255."""
    crop: int = 0
    """A training image is shifted by up to this many pixels."""
    flip: bool = False
    dtype: str = "uint8"


@dataclass(frozen=True)
class TokenInputs:
    """Token numbers. A batch may be cut shorter than `length`, where only padding is lost."""

    length: int
    vocabulary: int
    padding: int | None
    """The token that fills a text up on the right; None if every example is full."""
    dtype: str = "int32"
    packed: bool = False
    """Whether a row holds several conversations, which the field `POSITIONS` tells apart."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)


@dataclass(frozen=True)
class SeveralInputs:
    """Named arrays, which have no one shape or type. `DataInfo.inputs` has those of each."""

    shape: tuple[int, ...] = ()
    dtype: str = ""


Inputs = ArrayInputs | TableInputs | ImageInputs | TokenInputs | SeveralInputs


@dataclass(frozen=True)
class Signature:
    """What a model is told about the data."""

    inputs: Inputs
    task: str
    """The kind of the target, or `none`."""
    outputs: int
    """The size of the last axis of the model's output. 0 without a target."""
    examples: int
    """In the training split."""
    heads: tuple[tuple[str, int], ...] = ()
    """Of several labels, the kind of each and its number of outputs, which lie side by side."""
    folds: int = 0
    """Their number under `data.fold=all`, and otherwise 0."""
    levels: tuple[float, ...] = field(default=(), kw_only=True)
    """Of the quantiles that a lone label is predicted by, ascending."""
    usual_loss: bool = True
    """Whether the loss is plain cross-entropy or squared error. Only `design` is told if not."""


@dataclass(frozen=True)
class Names:
    """What each index of a model's inputs and outputs stands for."""

    columns: list[Hashable]
    """Of a table: a name for each input."""
    tokens: list[Hashable]
    outputs: list[Hashable]
    """Empty for a language model, whose outputs are its tokens."""


@dataclass(frozen=True)
class Advice:
    """How a model is best trained. It applies to a new run, for keys that the user has not set."""

    config: dict[str, Any] = field(default_factory=dict)
    """Nested, as in a recipe. It never sets `epochs` or `steps`."""
    patience: int | None = None
    """For the early stopping of a run with no set length."""
    most_epochs: int | None = None
    """After which a run with no set length ends, even if it still improves."""
    open_ended: dict[str, Any] = field(default_factory=dict)
    """Further keys for a run with no set length."""
    prefers_muon: bool = False
    """Whether the optimizer is Muon unless the user names one."""
    muon: dict[str, Any] = field(default_factory=dict)
    """Keys of `optimizer` under Muon, which otherwise takes those that `config` has for AdamW."""
    annealing: dict[str, Any] = field(default_factory=dict)
    """The `schedule` of a run with a set length, in place of that in `config`."""

"""`task=seq2seq`."""

from typing import Annotated, Literal

from trainer.schema.base import Role
from trainer.schema.task.base import LabelRequest, SupervisedSpec

SEQ2SEQ = "seq2seq"


class Seq2SeqSpec(SupervisedSpec):
    """A text from a text, such as its translation or summary, by a pretrained encoder-decoder."""

    type: Annotated[Literal["seq2seq"], Role.FIXED] = "seq2seq"
    label = LabelRequest(SEQ2SEQ)

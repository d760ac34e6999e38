"""`model=decoder`."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.schema.base import Count, DataClues, Suitability
from trainer.schema.model.base import BaseModelSpec

_USUAL_HEAD_WIDTH = 64


class DecoderSpec(BaseModelSpec):
    """A language model with rotary positions, RMS and QK norm, and grouped queries, as Qwen3 is.

    Its vocabulary and context come from the data.
    """

    type: Literal["decoder"] = "decoder"

    layers: Annotated[Count, Field(le=256)] = 3
    """Blocks of attention and a gated dense network."""

    heads: Annotated[Count, Field(le=1024)] | None = None
    """Heads of queries in each block, which divide `width` among them.

    By default, one for about every 64 of `width`, and at least two.
    """

    kv_heads: Annotated[Count, Field(le=1024)] | None = None
    """Heads of keys and values, each for a group of queries. By default, as many as `heads`."""

    width: Annotated[Count, Field(le=2**16)] = 96
    """The numbers that stand for each token."""

    mlp_width: Annotated[Count, Field(le=2**18)] | None = None
    """Hidden units of each dense network. By default 8/3 of `width`, up to a multiple of 64."""

    tied: bool = False
    """The head shares the embedding's weights, which spares many with a large vocabulary."""

    rope_theta: float = Field(default=10_000.0, gt=1)
    """The base of the rotary positions' wavelengths. Raise it for a context of many thousands."""

    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of embeddings and block outputs that is zeroed in training."""

    @property
    def query_heads(self) -> int:
        if self.heads:
            return self.heads
        step = self.kv_heads or 1
        counts = range(step, max(2, self.width // _USUAL_HEAD_WIDTH) + 1, step)
        return max((count for count in counts if self.width % (2 * count) == 0), default=step)

    @property
    def head_width(self) -> int:
        return self.width // self.query_heads

    @property
    def groups(self) -> int:
        return self.kv_heads or self.query_heads

    @property
    def hidden_units(self) -> int:
        return self.mlp_width or 64 * math.ceil(8 * self.width / 3 / 64)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        heads = self.query_heads
        if self.width % (2 * heads):
            raise ValueError(
                f"width={self.width} must be a multiple of twice heads={heads}, "
                "as rotary positions turn a head's numbers in pairs."
            )
        if heads % self.groups:
            raise ValueError(f"heads={heads} must be a multiple of kv_heads={self.groups}.")
        return self

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        is_language = data.type in ("text", "chat") and not data.labelled
        return Suitability.POSSIBLE if is_language else Suitability.NONE

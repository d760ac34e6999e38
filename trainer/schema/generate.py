"""`generate`: how `mode=predict` continues a prompt."""

from typing import Annotated

from pydantic import Field

from trainer.schema.base import Count, Seed, Spec


class GenerateSpec(Spec):
    """How a language model continues a prompt."""

    tokens: Annotated[Count, Field(le=10**6)] = 200
    """The most tokens to add. A tokenizer's end-of-text token ends the text sooner."""

    temperature: float = Field(default=0.8, ge=0)
    """Below 1 favours likely tokens, and 0 always takes the likeliest."""

    top_k: Count | None = None
    """Draw from this many of the likeliest tokens only."""

    seed: Seed = 0
    """The same seed, weights and prompt give the same text."""

"""`generate`: how `mode=predict` continues a prompt."""

from typing import Annotated

from pydantic import Field

from trainer.schema.base import Auto, Count, Seed, Spec


class GenerateSpec(Spec):
    """How a language model answers or continues a prompt."""

    tokens: Annotated[Count, Field(le=10**6)] = 200
    """The most tokens to add. The end of a turn or of a text comes sooner."""

    temperature: Annotated[float, Field(ge=0)] | Auto = "auto"
    """Below 1 favours likely tokens, and 0 always takes the likeliest.

    `auto` is 0 for `seq2seq`, and otherwise 0.8.
    """

    top_k: Count | None = None
    """Draw from this many of the likeliest tokens only."""

    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw from the likeliest tokens only, as many as have this probability together."""

    seed: Seed = 0
    """The same seed, weights and prompt give the same text."""

    template: Auto | bool = "auto"
    """Whether a text is a user's message, for the chat template, or is continued as it is.

    `auto` applies the template of a run on conversations, and that of a pretrained chat model.
    For `seq2seq`, the template is `data.prompt`.
    """

    batch_size: Annotated[Count, Field(le=1024)] = 16
    """The most prompts of a file that are answered together. It changes no answer."""

"""A language model's label."""

from typing import Literal

from trainer.data.saved import Saved


class NextToken(Saved):
    type: Literal["language_model"] = "language_model"
    vocabulary: int

    def describe(self) -> str:
        return f"the next token, of {self.vocabulary:,}"

"""`model=huggingface`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Conflict, Count, RunFacts, Spec, Text
from trainer.schema.model.base import BaseModelSpec


class LoraSpec(Spec):
    """Train low-rank additions to some layers, and a classifier's head. The rest is frozen."""

    rank: Annotated[Count, Field(le=4096)] = 8
    """The inner width of each addition."""

    alpha: Count = 16
    """An addition is scaled by `alpha / rank`."""

    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of an addition's inputs that is zeroed in training."""

    targets: list[Text] = Field(default_factory=list)
    """Endings of layer names, such as `c_attn`. By default, the body's dense layers.

    A body with none has its convolutions adapted.
    """


class HuggingFaceSpec(BaseModelSpec):
    """A pretrained model, with a head for the task. Needs the extra `huggingface`."""

    type: Literal["huggingface"] = "huggingface"

    name: Text | None = None
    """A model on the Hugging Face Hub, or a folder. A resume does not read it."""

    pretrained: bool = True
    """Start from the weights of `name`. If false, only its config and tokenizer are read."""

    batch_norm: Literal["auto", "frozen", "batch"] = "auto"
    """Train with the stored statistics, or with each batch's. `auto` is `frozen` if pretrained."""

    lora: LoraSpec | None = None

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if self.name is None:
            reason = "Name a folder, or a model on the Hub: model.name=distilbert/distilgpt2."
            yield Conflict("model.name", reason)
        if self.batch_norm != "auto" and getattr(run.data, "type", None) != "images":
            yield Conflict("model.batch_norm", "It is for models of pictures. Leave it out.")
        if getattr(run.data, "tokenizer", None) in ("characters", "words"):
            reason = "A pretrained model understands only its own tokens. Use auto."
            yield Conflict("data.tokenizer", reason, ("model.type",))

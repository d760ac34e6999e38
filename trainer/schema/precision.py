"""`precision`: number formats. `ema`: a moving average of the weights."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.schema.base import Count, Spec, Text

Scale = Annotated[float, Field(ge=1, le=2**64)]


class Fp32Spec(Spec):
    """Everything in float32."""

    type: Literal["fp32"] = "fp32"


class MixedSpec(Spec):
    keep_fp32: list[Text] = Field(default_factory=list)
    """Layers that compute in float32, by pattern of name (`blocks.*.fc2`) or type (`LayerNorm`)."""

    only: list[Text] = Field(default_factory=list)
    """If given, only these layers, named in the same way, compute in low precision."""


class Bf16Spec(MixedSpec):
    """Training passes in bfloat16. Weights, updates, losses and evaluation stay in float32."""

    type: Literal["bf16"] = "bf16"


class Fp16Spec(MixedSpec):
    """Training passes in float16, with a loss scale. The rest stays in float32."""

    type: Literal["fp16"] = "fp16"

    loss_scale: Literal["dynamic"] | Scale = "dynamic"
    """The factor on the loss that keeps small gradients from vanishing. A number fixes it."""

    drop_overflow_update: bool = True
    """Skip the update when a gradient overflows. With false, that is a `nonfinite` fault."""

    init_loss_scale: Scale = 2.0**24
    """Where a dynamic scale starts. Each step that it takes to come down makes no update."""

    scale_factor: float = Field(default=2.0, gt=1, le=2**16)
    """An overflow divides a dynamic scale by this, down to 1, and a clean window multiplies it."""

    scale_window: Count = 2000
    """Steps in a row without an overflow, after which a dynamic scale grows."""

    @model_validator(mode="after")
    def _keys_suit_the_scale(self) -> Self:
        if self.loss_scale != "dynamic":
            if key := _first_changed(self, ["init_loss_scale", "scale_factor", "scale_window"]):
                raise ValueError(
                    f"{key} is for a dynamic scale, and loss_scale fixes it. Leave one of them out."
                )
        elif not self.drop_overflow_update:
            raise ValueError(
                "A dynamic scale finds its level by overflowing, so drop_overflow_update=false "
                "needs a fixed one. Set precision.loss_scale=128, for example."
            )
        return self


PrecisionSpec = Annotated[Fp32Spec | Bf16Spec | Fp16Spec, Field(discriminator="type")]


class EmaSpec(Spec):
    """An exponential moving average of the weights."""

    decay: float | None = Field(default=None, gt=0, lt=1)
    """The share of the average that each update keeps, such as 0.999. Setting it turns this on."""

    warmup: bool = True
    """Hold the decay of update n to (1 + n) / (10 + n), so that the first weights fade fast."""

    evaluate: bool = True
    """Evaluation, the best weights, the result and `weights=` use the average."""

    @model_validator(mode="after")
    def _needs_a_decay(self) -> Self:
        if self.decay is None and (key := _first_changed(self, ["warmup", "evaluate"])):
            raise ValueError(f"{key} has no use without an average. Set ema.decay=0.999, say.")
        return self

    @property
    def delivered(self) -> bool:
        """Whether the average stands in for the weights outside training."""
        return self.decay is not None and self.evaluate


def _first_changed(spec: Spec, keys: Iterable[str]) -> str | None:
    # By value, since a saved config spells out every default.
    fields = type(spec).model_fields
    return next((key for key in keys if getattr(spec, key) != fields[key].default), None)

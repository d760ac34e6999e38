"""The loss scale of fp16, as functions of tensors. Its rule is MindSpore's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.schema.data import ChatSpec, TextSpec
from trainer.schema.precision import Fp16Spec
from trainer.schema.run import RunSpec

MOST_OVERFLOWS_IN_A_ROW = 1000
LOGGED = ("loss_scale", "skipped_updates")
_ANSWER_TOKENS_IN_A_ROW = 256
"""Only its order of magnitude matters."""

Scaling = Mapping[str, Tensor]
"""The scaler's state."""


class LossScaler:
    """Computes the loss scale from a state that the step passes in and takes back."""

    def __init__(self, spec: Fp16Spec, terms: int) -> None:
        """`terms` is the number of losses in a full batch."""
        self.spec = spec
        # The scale is meant for a mean, and passes give sums. A power of two rounds nothing.
        self._per_term = 0.5 ** (terms - 1).bit_length()

    def new_state(self, device: torch.device) -> dict[str, Tensor]:
        state = {"skipped": torch.tensor(0), "overflows_in_a_row": torch.tensor(0)}
        if self.spec.loss_scale == "dynamic":
            state["scale"] = torch.tensor(self.spec.init_loss_scale, dtype=torch.float32)
            state["clean_in_a_row"] = torch.tensor(0)
        return {name: tensor.to(device) for name, tensor in state.items()}

    def scale(self, state: Scaling) -> Tensor:
        if self.spec.loss_scale == "dynamic":
            return state["scale"]
        return torch.full_like(state["skipped"], self.spec.loss_scale, dtype=torch.float32)

    def factor(self, state: Scaling) -> Tensor:
        """What a pass's summed loss is multiplied by, and so its gradient."""
        return self.scale(state) * self._per_term

    def logged(self, state: Scaling) -> list[Tensor]:
        """The values of `LOGGED`."""
        return [self.scale(state), state["skipped"].float()]

    def is_exhausted(self, state: Scaling) -> Tensor:
        """Whether one more overflow is an error."""
        return state["overflows_in_a_row"] >= MOST_OVERFLOWS_IN_A_ROW

    def after(self, state: Scaling, overflow: Tensor) -> dict[str, Tensor]:
        """Return the scaler's state after a step that did or did not overflow."""
        new = {
            "skipped": state["skipped"] + overflow,
            "overflows_in_a_row": torch.where(overflow, state["overflows_in_a_row"] + 1, 0),
        }
        if self.spec.loss_scale != "dynamic":
            return new
        scale, clean = state["scale"], state["clean_in_a_row"] + 1
        grows = clean >= self.spec.scale_window
        larger = scale * self.spec.scale_factor
        smaller = (scale / self.spec.scale_factor).clamp(min=1)
        # No division would bring an infinite scale back.
        unless_overflow = torch.where(grows & larger.isfinite(), larger, scale)
        return new | {
            "scale": torch.where(overflow, smaller, unless_overflow),
            "clean_in_a_row": torch.where(overflow | grows, 0, clean),
        }

    def explain_exhaustion(self, step: int) -> str:
        lower = "" if self.spec.loss_scale == "dynamic" else "a lower precision.loss_scale, "
        return (
            f"The fp16 gradient overflowed in {MOST_OVERFLOWS_IN_A_ROW + 1:,} steps in a row, up "
            f"to step {step:,}, so nothing is being learnt. Try {lower}precision=bf16, "
            "precision.keep_fp32 for the layers with large values, or a lower optimizer.lr."
        )


def scaler_for(spec: RunSpec) -> LossScaler | None:
    """The run's loss scaler, or None unless it trains in fp16."""
    if not isinstance(spec.precision, Fp16Spec):
        return None
    data = spec.data
    tokens = data.context if isinstance(data, TextSpec) and data.label is None else 1
    if isinstance(data, ChatSpec) and spec.task.type != "preference":
        tokens = _ANSWER_TOKENS_IN_A_ROW
    return LossScaler(spec.precision, spec.batch_size * tokens)

"""Counting the operations of matrix products, convolutions and attention, forward and backward."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from trainer.engine.pass_context import PassContext
from trainer.runtime.calling import Inputs, call, map_tensors, tensors_in

_REAL_EXAMPLES = 2  # the fewest that batch normalization takes


def count(
    model: nn.Module, inputs: Inputs, recompute: bool | Sequence[str], stages: Mapping[str, int]
) -> Counter[int]:
    """Count the operations of a pass over `inputs`, by pipeline stage. `model` is left as it is.

    `stages` has the stage of each module that lies in just one.
    """
    try:
        return _count(
            _copy_without_weights(model, "meta"),
            map_tensors(lambda t: t.to("meta"), inputs),
            recompute,
            stages,
        )
    except Exception:
        device = next(model.parameters()).device
        if device.type == "meta":
            raise
    # The model looks at values, so it must really run.
    few = map_tensors(lambda tensor: tensor[:_REAL_EXAMPLES].to(device), inputs)
    wanted, taken = (len(tensors_in(each)[0]) for each in (inputs, few))
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        counts = _count(_copy_without_weights(model, device), few, recompute, stages)
    return Counter({stage: flops * wanted // taken for stage, flops in counts.items()})


def _copy_without_weights(model: nn.Module, device: str | torch.device) -> nn.Module:
    """Copy a model, but not the memory of its weights."""
    substitutes: dict[int, Any] = {id(b): b.to(device, copy=True) for b in model.buffers()}
    for weight in model.parameters():
        substitutes[id(weight)] = nn.Parameter(weight.detach().to(device), weight.requires_grad)
    return copy.deepcopy(model, substitutes).train()


def _count(
    model: nn.Module, inputs: Inputs, recompute: bool | Sequence[str], stages: Mapping[str, int]
) -> Counter[int]:
    wrapping = PassContext(model, recompute=recompute)
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    by_stage = _StageCounter(counter.get_total_flops)
    for name, stage in stages.items():
        model.get_submodule(name).register_forward_pre_hook(partial(by_stage.on_module, stage))
    # Attention is spelled out: the counter misses the CPU's kernel, and counts others otherwise.
    spelled_out = sdpa_kernel(SDPBackend.MATH)
    with warnings.catch_warnings(action="ignore"), spelled_out, counter, wrapping.installed():
        first = tensors_in(inputs)[0]
        with wrapping.forward_pass(torch.arange(len(first), device=first.device)):
            outputs = call(model, inputs)
        by_stage.forward = False
        torch.autograd.backward([t.sum() for t in tensors_in(outputs) if t.requires_grad])
    by_stage.switch_to(0)
    return by_stage.counts


def _convolution_backward(
    gradient: torch.Size, inputs: torch.Size, weight: torch.Size, *options: Any, **_: Any
) -> int:
    """Count a convolution's gradients. torch's formula ignores groups in that of the weight."""
    transposed, wanted = options[4], options[7]
    batch, _channels, *plane = inputs if transposed else gradient
    return 2 * weight.numel() * torch.Size([batch, *plane]).numel() * sum(wanted[:2])


class _StageCounter:
    """Assigns the growth of a running total to the stage that a pass is in."""

    def __init__(self, total: Callable[[], int]) -> None:
        self.counts: Counter[int] = Counter()
        self.forward = True
        self._total = total
        self._stage = 0

    def switch_to(self, stage: int) -> None:
        self.counts[self._stage] += self._total() - self.counts.total()
        self._stage = stage

    def on_module(self, stage: int, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self.forward and (earlier := self._stage) != stage:
            self.switch_to(stage)
            if arguments and getattr(arguments[0], "requires_grad", False):
                arguments[0].register_hook(lambda _: self.switch_to(earlier))

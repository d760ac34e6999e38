"""Tensor parallelism: which dense layers are divided, and whether the model computes the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Size, nn

from trainer.layout.placement import Cut
from trainer.parallel.meta_model import zeros_view
from trainer.parallel.trace import Operation, Trace

_RESHAPING = {"view", "reshape", "unflatten", "flatten"}
_ELEMENTWISE = set(
    """add sub mul div pow neg square relu relu6 leaky_relu elu selu celu gelu silu mish tanh
    sigmoid softplus hardswish hardtanh clamp exp erf dropout contiguous clone to float type_as
    transpose permute unsqueeze squeeze rsub truediv radd rmul""".split()  # noqa: SIM905
)
_ALONG_AN_AXIS = set(
    """softmax log_softmax softmin gumbel_softmax normalize cumsum cumprod cummax cummin
    logcumsumexp flip roll sort argsort diff glu chunk split cat""".split()  # noqa: SIM905
)
_TAKING_A_TYPE = {"to", "type_as"}


@dataclass(frozen=True)
class TensorPlan:
    """The dense layers that tensor parallelism divides, by their outputs or their inputs."""

    columns: Mapping[str, int]
    """The layers whose outputs are divided, with the number of projections fused in each."""
    rows: tuple[str, ...] = ()
    """The layers that take divided inputs. With none, each column layer gathers its output."""

    def cut(self, parameter: str) -> Cut | None:
        """How a parameter is divided, or None if every rank has it whole."""
        layer, _, kind = parameter.rpartition(".")
        if layer in self.columns:
            return Cut("tensor", 0, self.columns[layer])
        return Cut("tensor", 1) if layer in self.rows and kind == "weight" else None

    def shrink(self, stand_in: nn.Module, degree: int) -> nn.Module:
        """Shrink a stand-in's divided layers, so that it computes the shapes that one rank sees."""
        for name, parameter in list(stand_in.named_parameters()):
            if self.rows and (cut := self.cut(name)):
                layer, _, kind = name.rpartition(".")
                part = zeros_view(parameter.chunk(degree, cut.dim)[0], parameter.device)
                setattr(stand_in.get_submodule(layer), kind, nn.Parameter(part))
        return stand_in

    def mismatch(self, whole: Trace, divided: Trace) -> str | None:
        """Describe the first operation that would give something else on a part, if any does."""
        for on_whole, on_part in zip(whole.operations, divided.operations, strict=False):
            if not self._commutes(on_whole, on_part):
                return (
                    f"{on_whole.module or 'The model'} applies {on_whole.name} to outputs that are "
                    "divided. From a column layer to a row layer, each part must stand alone."
                )
            if _splits_a_gradient(on_whole, on_part):
                return (
                    f"{on_whole.module or 'The model'} applies {on_whole.name} to outputs that are "
                    "divided and to a learnt value that is not, which would get only a part of its "
                    "gradient. Leave out parallel.rows, or name other layers."
                )
        if whole.output != divided.output:
            return "The model's output would be divided. A row layer must follow each column layer."
        return None

    def _commutes(self, whole: Operation, part: Operation) -> bool:
        divided = [(a, b) for a, b in zip(whole.inputs, part.inputs, strict=False) if a != b]
        name = whole.name.strip("_")
        if not divided:
            return True
        if whole.parameters:
            return whole.module in self.rows
        if whole.output == part.output:
            return False
        if name in _RESHAPING:
            return _before_cut(*divided[0]) == _before_cut(whole.output, part.output)
        if name in _ALONG_AN_AXIS:
            size, axis = len(divided[0][0]), _cut_axis(*divided[0])
            if {axis, axis - size} & set(whole.numbers):
                return False
        return name in _ELEMENTWISE or all(a[-1] == b[-1] for a, b in divided)


def _splits_a_gradient(whole: Operation, part: Operation) -> bool:
    """Whether a learnt, undivided input would get only a part of its gradient.

    The ranks' gradients are added up only at a column layer's input.
    """
    same = [a == b for a, b in zip(whole.inputs, part.inputs, strict=False)]
    if all(same) or whole.name in _TAKING_A_TYPE:
        return False
    return any(undivided and learnt for undivided, learnt in zip(same, whole.learnt, strict=False))


def divided_dropouts(whole: Trace, divided: Trace) -> dict[int, int]:
    """Find the dropouts whose input is divided.

    Maps the amount of noise drawn before each to the size of an example's axes before the divided
    one.
    """
    return {
        drawn: _before_cut(shape, part) // shape[0]
        for (drawn, shape), (_, part) in zip(whole.dropouts, divided.dropouts, strict=True)
        if shape != part
    }


def _before_cut(whole: Size, part: Size) -> int:
    """The size of all the dimensions before the one that is divided."""
    return math.prod(whole[: _cut_axis(whole, part)])


def _cut_axis(whole: Size, part: Size) -> int:
    return [a == b for a, b in zip(whole, part, strict=True)].index(False)

"""One stage of a pipeline: the model's own `forward`, entered and left in the middle.

So a model needs no second description of itself, and its parameters keep their names.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainer.engine.fast_kernels import FastKernels
from trainer.parallel.partition import Partition
from trainer.runtime.calling import Inputs, Outputs, call
from trainer.runtime.noise import PositionalNoise


class StageNoise(PositionalNoise):
    """Draws this rank's part of the noise that one worker would draw."""

    fuses_attention_on_gpus = False  # the ranks of a tensor group would all draw the same

    def __init__(
        self, keys: Tensor, drawn_before: int, divided: dict[int, int], part: tuple[int, int]
    ) -> None:
        """`divided` comes from `divided_dropouts`. `part` is the tensor index and degree."""
        super().__init__(keys)
        self._drawn_before = drawn_before
        self._divided = divided
        self._part = part
        self._started = drawn_before == 0

    def start_stage(self) -> None:
        self._drawn, self._started = self._drawn_before, True

    def draw(self, count: int) -> Tensor:
        return self._own_part(super().draw, count)

    def _kept(self, count: int, least: int, gain: float | None) -> Tensor:
        return self._own_part(partial(super()._kept, least=least, gain=gain), count)

    def _own_part(self, draw: Callable[[int], Tensor], count: int) -> Tensor:
        if not self._started or (outer_size := self._divided.get(self._drawn)) is None:
            return draw(count)
        index, degree = self._part
        return draw(count * degree).reshape(len(self._keys), outer_size, degree, -1)[:, :, index]


class FastStageNoise(StageNoise, FastKernels):
    """Also swaps operators, as one worker does under `sink.fast_kernels`."""


class _Reached(Exception):
    """The next stage's first layer was called."""

    def __init__(self, states: Tensor) -> None:
        self.states = states


class Stage(nn.Module):
    """Runs the layers of one pipeline stage, by hooks in the model's own `forward`."""

    def __init__(self, model: nn.Module, partition: Partition, number: int) -> None:
        super().__init__()
        self.model = model
        self._arrival: list[Any] = []
        whole, (start, *later) = partition.structure.whole, partition.starts[number:]
        if later:
            model.get_submodule(whole.layers[later[0]].name).register_forward_pre_hook(_leave)
        if number == 0:
            return
        # What precedes the first layer still runs, as later ones may need its masks.
        for name in whole.carriers:
            if all(begin >= 0 and end < start for begin, end in whole.calls[name]):
                vars(model.get_submodule(name))["forward"] = partial(_skip, whole.tuples.get(name))
        # Before the hook with which DTensor takes up the input of a divided layer.
        first = model.get_submodule(whole.layers[start].name)
        first.register_forward_pre_hook(self._arrive, prepend=True)

    def forward(
        self, inputs: Inputs, states: Tensor | None = None, noise: StageNoise | None = None
    ) -> Outputs:
        """Return the stage's output, given the model's `inputs` and the last stage's `states`."""
        self._arrival[:] = states, noise
        try:
            outputs = call(self.model, inputs)
        except _Reached as reached:
            outputs = reached.states.float()
        finally:
            self._arrival.clear()
        return outputs

    def _arrive(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not self._arrival:
            return None
        states, noise = self._arrival
        self._arrival.clear()
        if noise:
            noise.start_stage()
        # The layer may work in place, and what was received is a leaf.
        return (states.clone(), *args[1:])


def _leave(_: nn.Module, args: tuple[Any, ...]) -> None:
    raise _Reached(args[0])


def _skip(length: int | None, states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return states if length is None else (states, *[None] * (length - 1))

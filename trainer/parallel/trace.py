"""What one forward pass shows of a model: the order of its layers, and what flows between them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.runtime.calling import Inputs, Shapes, call, shapes_in, tensors_in
from trainer.runtime.noise import PositionalNoise
from trainer.torch_internals import no_function_modes, tree_leaves

_AXIS_KEYWORDS = ("dim", "dims", "axis")


class Operation(NamedTuple):
    """One call of a torch function in a traced pass."""

    name: str
    module: str
    """The innermost one that was running."""
    inputs: list[torch.Size]
    """Of the tensors that are no parameters."""
    output: torch.Size
    parameters: list[str]
    learnt: list[bool]
    """For each of the inputs, whether a gradient may flow back through it."""
    numbers: list[int]
    """The whole numbers among its arguments that may name an axis."""


class LayerStart(NamedTuple):
    """The start of a layer."""

    name: str
    shape: torch.Size
    """Of its first argument."""
    drawn: int
    """The noise that each example has drawn so far."""


@dataclass
class Trace:
    """The record of one forward pass."""

    layers: list[LayerStart] = field(default_factory=list)
    uncuttable: set[int] = field(default_factory=set)
    """The layers that get more from earlier ones than one tensor of floats."""
    uses: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The times at which each parameter and buffer is used.

    Time `n` lasts from the start of layer `n` to the next's, and -1 is before the first.
    """
    users: dict[str, set[str]] = field(default_factory=dict)
    """For each, the modules that are running at every use."""
    calls: dict[str, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    """For each module, the times at which its calls start and end."""
    carriers: set[str] = field(default_factory=set)
    """The modules whose first argument comes from a parameter or a layer."""
    tuples: dict[str, int] = field(default_factory=dict)
    """The modules that return a tuple, with its length."""
    overwritten: set[str] = field(default_factory=set)
    """The modules whose output is later changed in place."""
    dropouts: list[tuple[int, torch.Size]] = field(default_factory=list)
    """The noise that was drawn before each, and its shape."""
    operations: list[Operation] = field(default_factory=list)
    output: Shapes = ()


@torch.no_grad()
def trace(stand_in: nn.Module, inputs: Inputs, layers: Collection[str]) -> Trace:
    """Record a training pass of a stand-in, which keeps the hooks and so cannot be used again."""
    found = Trace()
    first = tensors_in(inputs)[0]
    noise = _RecordingNoise(first.new_zeros(len(first), dtype=torch.int64), found)
    watcher = _TraceRecorder(stand_in, layers, noise, found)
    with torch.random.fork_rng(devices=[]), noise, watcher:
        found.output = shapes_in(call(stand_in.train(), inputs))
    found.overwritten = {name for name, t, version in watcher.outputs if t._version != version}
    return found


class _RecordingNoise(PositionalNoise):
    fuses_attention_on_gpus = False  # as in the stages, whose draws it counts

    def __init__(self, keys: Tensor, found: Trace) -> None:
        super().__init__(keys)
        self._found = found

    @property
    def drawn(self) -> int:
        return self._drawn

    def _dropout(self, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        before, result = self._drawn, super()._dropout(values, *args, **kwargs)
        if self._drawn > before:
            self._found.dropouts.append((before, values.shape))
        return result


class _TraceRecorder(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, layers: Collection[str], noise: _RecordingNoise, found: Trace
    ) -> None:
        super().__init__()
        self.outputs: list[tuple[str, Tensor, int]] = []
        self._layers = layers
        self._noise = noise
        self._found = found
        self._names = {t: name for name, t in [*model.named_parameters(), *model.named_buffers()]}
        self._running: list[tuple[str, int]] = []
        self._born: dict[Tensor, int] = {}
        """When each tensor was made that depends on a parameter or on a layer."""
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            module.register_forward_hook(partial(self._leave, name))

    @property
    def _now(self) -> int:
        return len(self._found.layers) - 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if outputs := tensors_in(result):
            axes = [value for key, value in (kwargs or {}).items() if key in _AXIS_KEYWORDS]
            numbers = [leaf for leaf in tree_leaves((args, axes)) if type(leaf) is int]
            self._note(getattr(func, "__name__", ""), tensors_in((args, kwargs)), outputs, numbers)
        return result

    def _note(
        self, operation: str, inputs: list[Tensor], outputs: list[Tensor], numbers: list[int]
    ) -> None:
        found, now = self._found, self._now
        running = [name for name, _ in self._running]
        for name in filter(None, map(self._names.get, inputs)):
            found.uses[name].add(now)
            found.users[name] = found.users.get(name, set(running)).intersection(running)
        parameters = [self._names.get(t, "") for t in inputs if isinstance(t, nn.Parameter)]
        births = [self._born[tensor] for tensor in inputs if tensor in self._born]
        values = [tensor for tensor in inputs if not isinstance(tensor, nn.Parameter)]
        learnt = [tensor in self._born and tensor.is_floating_point() for tensor in values]
        if parameters or births:
            found.uncuttable.update(range(min(births, default=now) + 1, now + 1))
            self._born |= {tensor: now for tensor in outputs if tensor not in self._names}
        shapes = [tensor.shape for tensor in values]
        module = running[-1] if running else ""
        found.operations.append(
            Operation(operation, module, shapes, outputs[0].shape, parameters, learnt, numbers)
        )

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        found = self._found
        if name in self._layers and name not in found.calls:
            if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
                with no_function_modes():
                    args = (args[0].clone(), *args[1:])
                found.layers.append(LayerStart(name, args[0].shape, self._noise.drawn))
                self._born[args[0]] = self._now
            else:
                found.layers.append(LayerStart(name, torch.Size(), self._noise.drawn))
                found.uncuttable.add(self._now)
        elif name in self._layers:
            found.uncuttable.update(range(found.calls[name][0][0], self._now + 1))
        if args and isinstance(args[0], Tensor) and args[0] in self._born:
            found.carriers.add(name)
        self._running.append((name, self._now))
        return args

    def _leave(self, name: str, _: nn.Module, args: Any, output: Any) -> None:
        self._found.calls[name].append((self._running.pop()[1], self._now))
        if isinstance(output, tuple):
            self._found.tuples[name] = len(output)
        self.outputs += [(name, tensor, tensor._version) for tensor in tensors_in(output)]

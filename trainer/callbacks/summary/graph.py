"""The model's graph, from watching one forward pass. Any model that runs can be drawn so."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from tensorboard.compat.proto.graph_pb2 import GraphDef
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from trainer.runtime.calling import Inputs, arguments_of, map_tensors, tensors_in


def graph_of(model: nn.Module, inputs: Inputs) -> GraphDef:
    """Record a node for each operation in evaluation mode, inside the layers that ran it."""
    recorder = _GraphRecorder()
    inputs = map_tensors(lambda tensor: tensor.to(next(model.parameters()).device), inputs)
    # Copies, as the workers have yet to inherit the model, and a pass might change these.
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    recorder.add("input", "Input", [], tensors_in(inputs))
    for kind, tensors in (("Parameter", model.named_parameters()), ("Buffer", buffers.items())):
        for name, tensor in tensors:
            recorder.add(name.replace(".", "/"), kind, [], [tensor])
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng([]):
        for name, layer in model.named_modules():
            stack.enter_context(layer.register_forward_pre_hook(partial(recorder.enter, name)))
            stack.enter_context(layer.register_forward_hook(recorder.leave))
        stack.callback(model.train)
        with recorder:
            outputs = functional_call(model.eval(), buffers, *arguments_of(inputs))
    recorder.add("output", "Output", tensors_in(outputs), tensors_in(outputs))
    return recorder.graph


class _GraphRecorder(TorchFunctionMode):
    """Adds a node to a graph for each torch function that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = GraphDef()
        self.graph.versions.producer = 22
        self._layers = [""]
        self._uses: Counter[str] = Counter()
        # The tensor is held so that no other takes its id.
        self._sources: dict[int, tuple[str, Tensor]] = {}

    def enter(self, name: str, *_: Any) -> None:
        self._layers.append(name)

    def leave(self, *_: Any) -> None:
        self._layers.pop()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        if outputs := tensors_in(result):
            operation = getattr(func, "__name__", "call").strip("_")
            name = "/".join(filter(None, [*self._layers[-1].split("."), operation]))
            self.add(name, operation, tensors_in([args, kwargs]), outputs)
        return result

    def add(self, name: str, op: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self._uses[name] += 1
        if self._uses[name] > 1:
            name += f"_{self._uses[name]}"
        sources = [self._sources[id(tensor)][0] for tensor in inputs if id(tensor) in self._sources]
        node = self.graph.node.add(name=name, op=op, input=sources)
        for at, tensor in enumerate(outputs):
            self._sources[id(tensor)] = f"{name}:{at}" if at else name, tensor
            shape = node.attr["_output_shapes"].list.shape.add()
            for size in tensor.shape:
                shape.dim.add(size=size)

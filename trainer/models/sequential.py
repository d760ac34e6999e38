"""A network from a list of layers."""

from typing import Any

from torch import nn

from trainer.errors import refuse
from trainer.models.layers import Shape, ShapeError, build_layer
from trainer.schema.model.sequential import SequentialSpec
from trainer.signature import Signature, TokenInputs

_KEY = "model.layers"
_LAYERS_TRACED = 6


def build(spec: SequentialSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if isinstance(signature.inputs, TokenInputs):
        reason = "sequential cannot read text. Use gpt, text_classifier or huggingface."
        raise refuse("model.type", reason)
    if not spec.layers:
        raise refuse(
            _KEY, "List the layers, as in [flatten, {type: linear, width: 64}, relu, linear]."
        )
    model, outputs = nn.Sequential(), signature.outputs
    shape: Shape = signature.inputs.shape
    trace = [f"input {list(shape)}"]
    for place, layer in enumerate(spec.layers):
        name = layer.name or str(place)
        if hasattr(model, name) or name.startswith("pixel_"):
            raise refuse(f"{_KEY}.{place}.name", f'"{name}" is taken. Choose another name.')
        try:
            module, shape = build_layer(layer, shape, outputs)
        except ShapeError as error:
            called = f'{layer.type} "{layer.name}"' if layer.name else layer.type
            reason = f"{called} gets examples of shape {list(shape)}. {error}"
            raise refuse(f"{_KEY}.{place}", f"{reason}\n{_traced(trace)}") from None
        model.add_module(name, module)
        trace.append(f"{layer.type} {list(shape)}")
    if shape != (outputs,):
        raise refuse(
            f"{_KEY}.{len(spec.layers) - 1}",
            f"The last layer gives shape {list(shape)}, and the task needs [{outputs}]. End with "
            f"{'flatten and ' * (len(shape) > 1)}a linear that has no width.\n{_traced(trace)}",
        )
    if not list(model.parameters()):
        raise refuse(_KEY, "No layer has anything to learn. End with a linear.")
    return model


def _traced(trace: list[str]) -> str:
    shown = trace if len(trace) <= _LAYERS_TRACED else ["...", *trace[-_LAYERS_TRACED:]]
    return f"Shapes so far: {', '.join(shown)}"

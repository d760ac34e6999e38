"""A model of the user's own, named by `model._target_`."""

import math
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from trainer.errors import refuse
from trainer.models import has_one_input
from trainer.plugins import Plugin
from trainer.schema.model.custom import CustomModelSpec
from trainer.signature import ImageInputs, Signature, TokenInputs

ANY_DATA = True

_INPUT_WIDTH = ("in_features", "input_size", "input_dim", "in_dim")
_OUTPUT_WIDTH = ("out_features", "output_size", "output_dim", "out_dim", "num_classes")
_CHANNELS = ("in_channels", "in_chans")


def build(spec: CustomModelSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    """Call the target with those sizes of the data that exist, and that it has arguments for."""
    inputs, sizes = signature.inputs, dict[str, int]()
    if has_one_input(signature):
        sizes |= dict.fromkeys(_INPUT_WIDTH, math.prod(inputs.shape))
    if signature.outputs:
        sizes |= dict.fromkeys(_OUTPUT_WIDTH, signature.outputs)
    if isinstance(inputs, ImageInputs):
        sizes |= dict.fromkeys(_CHANNELS, inputs.shape[0])
    if isinstance(inputs, TokenInputs):
        sizes["vocab_size"] = inputs.vocabulary
    model: nn.Module = Plugin("model", spec, sizes).create_a(nn.Module)
    tensors = *model.named_parameters(), *model.named_buffers()
    if lazy := [name for name, tensor in tensors if is_lazy(tensor)]:
        reason = f"Its {lazy[0]} is lazy, and has no size yet. Give the layer its input size,"
        raise refuse("model", f"{reason} or call the model once in its constructor.")
    return model

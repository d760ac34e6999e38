"""The multilayer perceptron."""

from collections import OrderedDict

from torch import nn

from trainer.spec.model import MlpSpec

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}
_NORMS = {"layer": nn.LayerNorm, "batch": nn.BatchNorm1d}


def mlp(spec: MlpSpec, input_width: int, output_width: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    width = input_width
    for number, hidden in enumerate(spec.hidden, start=1):
        layers[f"fc{number}"] = nn.Linear(width, hidden)
        if spec.norm != "none":
            layers[f"norm{number}"] = _NORMS[spec.norm](hidden)
        layers[f"activation{number}"] = _ACTIVATIONS[spec.activation]()
        if spec.dropout:
            layers[f"dropout{number}"] = nn.Dropout(spec.dropout)
        width = hidden
    layers[f"fc{len(spec.hidden) + 1}"] = nn.Linear(width, output_width)
    return nn.Sequential(layers)

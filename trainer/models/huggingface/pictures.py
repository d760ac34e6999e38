"""What a pretrained classifier of pictures adds: its blueprint, its layers' modes and its rates."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.errors import refuse
from trainer.models.huggingface.architecture import construct
from trainer.models.huggingface.calling import WithoutValues
from trainer.models.huggingface.head import head_modules, head_names
from trainer.models.huggingface.processor import configured_size, read_processor
from trainer.models.huggingface.weights import typical_weight
from trainer.schema.model import HuggingFaceSpec
from trainer.signature import Advice, ImageInputs, Signature

PICTURES = "pictures"
"""The blueprint's entry for all of this. Runs that were stored without it keep their bits."""

_BATCH_SIZE = 16
_LORA_LR = 5e-4
_WARMUP_STEPS = 10
_STEPS_PER_OUTPUT = 5
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 20
_LAST_LR_SHARE = 0.1
_BODY_LR_PER_WEIGHT = 1e-3
"""Adam's steps do not grow with the weights, whose size differs tenfold between models."""
_USUAL_WEIGHT = 0.02
_MOST_MEASURED_PARAMETERS = 2**29
"""A larger model can be planned without a download of its weights."""


class _Pace(NamedTuple):
    head_lr: float
    steps: int


_USUAL_PACE = _Pace(2e-3, 50)
_PACE_WITH_BATCH_NORM = _Pace(1e-2, 75)
"""Such networks have smaller features, and more of what they learn lies in the body."""


def design_pictures(
    spec: HuggingFaceSpec, signature: Signature, inputs: ImageInputs, config: dict[str, Any]
) -> dict[str, Any]:
    """The blueprint's entries for the pixel scale, the size, the head and batch normalization."""
    processor = read_processor(str(spec.name))
    with torch.device("meta"):
        model = construct(signature, config).eval()
    sizes = [inputs.shape[1:], processor.size, configured_size(model.config)]
    *earlier, last = dict.fromkeys(filter(None, sizes))
    taken = (size for size in earlier if _takes(model, processor.channels, size))
    size = next(taken, last)
    head = {p for module in head_modules(model) for p in module.parameters()}
    free = [
        name
        for name, parameter in model.named_parameters()
        if not any(fnmatchcase(name, pattern) for pattern in spec.freeze)
    ]
    facts: dict[str, Any] = {
        "size": list(size),
        "head": [n for n in head_names(model) if any(each.startswith(f"{n}.") for each in free)],
        "trains_body": any(model.get_parameter(name) not in head for name in free),
    }
    if spec.pretrained and model.num_parameters() <= _MOST_MEASURED_PARAMETERS:
        facts["typical_weight"] = float(f"{typical_weight(str(spec.name)) or _USUAL_WEIGHT:.2g}")
    return {"pixels": processor.pixels, PICTURES: facts} | _batch_norm(spec, model)


def _takes(model: Any, channels: int, size: tuple[int, ...]) -> bool:
    """Whether the network runs at this size. Most transformers need that of their pretraining."""
    try:
        with torch.device("meta"), torch.no_grad(), WithoutValues():
            model(pixel_values=torch.empty(1, channels, *size))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def _batch_norm(spec: HuggingFaceSpec, model: nn.Module) -> dict[str, str]:
    if not any(_batch_norms(model)):
        if spec.batch_norm != "auto":
            raise refuse("model.batch_norm", "The model has no batch normalization. Leave it out.")
        return {}
    usual = "frozen" if spec.pretrained else "batch"
    return {"batch_norm": usual if spec.batch_norm == "auto" else spec.batch_norm}


def _batch_norms(model: nn.Module) -> Iterator[nn.Module]:
    return (layer for layer in model.modules() if isinstance(layer, _BatchNorm))


def adapt_layers(model: nn.Module, blueprint: dict[str, Any]) -> None:
    """Make a picture's training pass depend on its position alone, and not on its batch."""
    for layer in model.modules():
        kind: Any = type(layer)
        if kind.__name__.endswith("DropPath") and getattr(layer, "drop_prob", 0):
            layer.__class__ = _mixed(_PositionalDropPath, kind)
        elif isinstance(layer, _BatchNorm) and blueprint.get("batch_norm") == "frozen":
            layer.__class__ = _mixed(_FrozenStatistics, kind)


@cache
def _mixed(mixin: type[Any], kind: type[Any]) -> type[Any]:
    return type(kind.__name__, (mixin, kind), {})


class _FrozenStatistics(nn.Module):
    """A batch normalization that uses its stored statistics in training too."""

    def train(self, mode: bool = True) -> "_FrozenStatistics":
        super().train(mode)
        self.training = False
        return self


class _PositionalDropPath(nn.Module):
    """Stochastic depth by way of dropout, which draws by the example's position."""

    drop_prob: float

    def forward(self, states: Tensor) -> Tensor:
        if not self.training:
            return states
        ones = states.new_ones(len(states), *[1] * (states.ndim - 1))
        kept = functional.dropout(ones, self.drop_prob)
        return states * (kept if getattr(self, "scale_by_keep", True) else kept.sign())


def new_outputs(model: Any) -> list[str]:
    """The names of the parameters of the head's last layers, which start at zero if they are new.

    Random ones would add noise to the answers, and send it back into the pretrained body.
    """
    head = head_modules(model)
    return [
        name
        for prefix, layer in model.named_modules()
        if layer in head and isinstance(layer, nn.Linear | nn.Conv2d)
        if len(layer.weight) == model.config.num_labels
        for name, _ in layer.named_parameters(prefix)
    ]


def advise_fine_tuning(
    spec: HuggingFaceSpec, signature: Signature, blueprint: dict[str, Any]
) -> Advice:
    """A few epochs at a falling rate, in which the head learns far faster than the body."""
    facts = blueprint[PICTURES]
    pace = _PACE_WITH_BATCH_NORM if "batch_norm" in blueprint else _USUAL_PACE
    optimizer: dict[str, Any] = {"lr": pace.head_lr, "clip_norm": 1.0}
    if spec.lora or facts["trains_body"]:
        lr = _BODY_LR_PER_WEIGHT * facts.get("typical_weight", _USUAL_WEIGHT)
        optimizer["lr"] = _LORA_LR if spec.lora else float(f"{lr:.2g}")
        optimizer["groups"] = [{"match": f"{name}.*", "lr": pace.head_lr} for name in facts["head"]]
    steps = pace.steps + _STEPS_PER_OUTPUT * signature.outputs
    epochs = math.ceil(steps / math.ceil(signature.examples / _BATCH_SIZE))
    epochs = min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)
    decay = {"type": "exponential", "every": f"{epochs}epochs", "gamma": _LAST_LR_SHARE}
    return Advice(
        {"batch_size": _BATCH_SIZE, "optimizer": optimizer},
        patience=2,
        most_epochs=epochs,
        open_ended={"schedule": decay | {"warmup": _WARMUP_STEPS}},
        annealing={"type": "linear", "warmup": _WARMUP_STEPS},
    )

"""The reference of preference training: the model as it was before the first step.

Only the trained parameters are held twice, so under LoRA the reference costs one more adapter.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.errors import refuse
from trainer.models.token_head import score_logits
from trainer.signature import REFERENCE_LOG_PROBS

REFERENCE = "dpo_reference"
"""The child of the model that holds the frozen copies."""

Item = TypeVar("Item")


def add_reference(model: nn.Module, pretrained: bool) -> None:
    """Have `forward` score its `targets` twice: as the model is now, and as the reference.

    A `pretrained` model's own dropout is turned off, as its noise would drown the difference.
    """
    copies, first = nn.ParameterDict(), {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            first[parameter] = key = name.replace(".", "-")
            copies[key] = nn.Parameter(parameter.detach().clone(), requires_grad=False)
    tied = model.named_parameters(remove_duplicate=False)
    keys = {name: first[parameter] for name, parameter in tied if parameter in first}
    model.add_module(REFERENCE, copies)

    def forward(self: Any, *args: Any, as_reference: bool = False, **given: Any) -> Any:
        if given.get("targets") is None:
            return type(self).forward(self, *args, **given)
        if as_reference:
            return _log_probs(self, **given)
        held = self.get_submodule(REFERENCE)
        frozen = {name: held[key] for name, key in keys.items()}
        with torch.no_grad(), _evaluating(self):
            arguments = given | {"as_reference": True}
            reference = functional_call(self, frozen, (), arguments, tie_weights=False)
        return {"log_probs": _log_probs(self, **given), REFERENCE_LOG_PROBS: reference}

    vars(model)["forward"] = MethodType(forward, model)
    if pretrained:
        _turn_off_dropout(model)


@contextmanager
def starting_reference(model: nn.Module) -> Iterator[None]:
    """Hide a model's reference while its first weights are loaded, and then copy them to it."""
    if not isinstance(copies := getattr(model, REFERENCE, None), nn.ParameterDict):
        yield
        return
    delattr(model, REFERENCE)
    try:
        yield
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    copies[name.replace(".", "-")].copy_(parameter)
    finally:
        model.add_module(REFERENCE, copies)


def without_reference(tensors: Mapping[str, Item]) -> dict[str, Item]:
    """The model's own among a run's stored tensors."""
    return {name: each for name, each in tensors.items() if not name.startswith(f"{REFERENCE}.")}


def _log_probs(model: Any, tokens: Tensor, targets: Tensor, **packing: Tensor) -> Tensor:
    if getattr(model, "scores_targets", False) is True:
        scores = type(model).forward(model, tokens, targets=targets, **packing)
    else:
        outputs = type(model).forward(model, tokens, **packing)
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
            raise refuse("model", "It must return logits of [texts, tokens, vocabulary].")
        scores = score_logits(logits, targets)
    log_probs: Tensor = scores["log_probs"]
    return log_probs


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _turn_off_dropout(model: nn.Module) -> None:
    """Zero every rate but that of `model.lora.dropout`."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
            module.p = 0.0
        rates = [key for key, value in vars(module).items() if type(value) is float]
        vars(module).update({key: 0.0 for key in rates if "dropout" in key or key == "layerdrop"})

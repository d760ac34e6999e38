"""Tells a pretrained model's head from its body."""

from typing import Any

from torch import nn

from trainer.hub import TIMM


def head_names(model: Any) -> list[str]:
    """The names of the head's outermost modules that have weights."""
    if model.config.model_type == TIMM:
        # transformers takes all of timm's network for the body. A distilled one has two heads.
        found = model.timm_model.get_classifier()
        layers = found if isinstance(found, tuple) else (found,)
        return [name for name, layer in model.named_modules() if layer in layers]
    children = () if model.base_model is model else model.named_children()
    return [
        name for name, child in children if child is not model.base_model and child.state_dict()
    ]


def head_modules(model: Any) -> set[nn.Module]:
    """All modules of the head."""
    return {each for name in head_names(model) for each in model.get_submodule(name).modules()}

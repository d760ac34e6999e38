"""Finds out what a language model's architecture allows, by running it on a few tokens.

It needs only the config, and little memory whatever the model's size: one layer of each kind runs,
on made-up weights whose rows overlap in memory.
"""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.hub import model_config
from trainer.models.huggingface.architecture import KEY, construct, saved_config
from trainer.models.huggingface.frozen import WideningLinear, narrow_frozen
from trainer.models.huggingface.language_model import last_states, logits_of, make_language_model
from trainer.models.huggingface.storage import allocate
from trainer.signature import Signature, TokenInputs

_LENGTHS = (5, 6)
_READ_INPUTS = 64
_TOLERANCE = 1e-4


class Traits(NamedTuple):
    """What has been seen to hold. A model that fails in the probe has none of these."""

    head: dict[str, Any] | None = None
    """The `scale` and `cap` of its logits, if nothing else follows a dense head."""
    packs: bool = False
    """A conversation gets in a packed row what it gets alone."""
    narrows: bool = False
    """It computes the same from 16-bit matrices that widen themselves."""


def probe(name: str) -> Traits:
    """Probe the model of a folder, or of a name on the Hub."""
    return _probe(json.dumps(saved_config(model_config(KEY, name))))


@lru_cache(maxsize=1)
def _probe(config: str) -> Traits:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if (model := _unless_failing(partial(_stand_in, json.loads(config)))) is None:
            return Traits()
        tokens = (torch.arange(sum(_LENGTHS)) * 7 % 13 + 3)[None]
        allocate(model, partial(_overlapping, torch.Generator().manual_seed(0), None))
        with _FewInputs():
            narrow = _unless_failing(partial(logits_of, model, tokens, None))
        allocate(model, partial(_overlapping, torch.Generator().manual_seed(0), torch.float32))
        with _FewInputs():
            wide = _unless_failing(partial(logits_of, model, tokens, None))
            return Traits(
                _unless_failing(partial(_head, model, tokens)),
                bool(_unless_failing(partial(_packs, model, tokens))),
                narrow is not None and wide is not None and torch.equal(narrow, wide),
            )


def _unless_failing(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception:  # the models' errors share no narrower class
        return None


def _stand_in(config: dict[str, Any]) -> Any:
    signature = Signature(TokenInputs(sum(_LENGTHS), 0, None), "language_model", 0, 0)
    with torch.device("meta"):
        model = construct(signature, config, experts_implementation="eager")
    narrow_frozen(model.requires_grad_(False), torch.bfloat16, (), every_kind=True)
    text = model.config.get_text_config()
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList) and len(stack) == getattr(text, "num_hidden_layers", 0):
            _skip_repeats(stack, getattr(text, "layer_types", None) or [None] * len(stack))
    return make_language_model(model, text.vocab_size, None).eval()


def _skip_repeats(stack: nn.ModuleList, layer_types: list[Any]) -> None:
    """Have each layer that is like an earlier one return what the last layer to run did."""
    kinds, latest = set(), [None]
    for layer, layer_type in zip(stack, layer_types, strict=False):
        kind = layer_type, *map(type, layer.modules()), *(p.shape for p in layer.parameters())
        if kind in kinds:
            vars(layer)["forward"] = lambda *_, **__: latest[0]
        layer.register_forward_hook(lambda _, __, output: latest.__setitem__(0, output))
        kinds.add(kind)


def _overlapping(generator: torch.Generator, dtype: torch.dtype | None, like: Tensor) -> Tensor:
    """Random weights that `bfloat16` holds exactly, in the memory of a row and a column."""
    values = torch.randn(1 + sum(like.shape), generator=generator) / _READ_INPUTS**0.5
    rounded: Tensor = (values + 1 if like.ndim < 2 else values).bfloat16()
    return rounded.to(dtype or like.dtype).as_strided(like.shape, [1] * like.ndim)


class _FewInputs(TorchFunctionMode):
    """Keeps overlapping weights from being copied whole: a dense layer reads its first inputs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            args = args[0][..., :_READ_INPUTS], args[1][:, :_READ_INPUTS], *args[2:]
        elif func is Tensor.float and isinstance(weight := args[0], nn.Parameter):
            values = weight.as_strided([1 + sum(weight.shape)], [1]).float()
            return values.as_strided(weight.shape, weight.stride())
        return func(*args, **kwargs or {})


def _head(model: Any, tokens: Tensor) -> dict[str, Any] | None:
    """Have the head give known values, and fit a scale and a cap to the logits that come out."""
    head = model.get_output_embeddings()
    if type(head) not in (nn.Linear, WideningLinear) or head not in model.children():
        return None
    if last_states(model, tokens, None).shape != (*tokens.shape, head.in_features):
        return None
    tiny, huge = 2.0**-14, 2.0**40
    given = 50 * torch.randn(*tokens.shape, head.out_features)
    given[0, 0, :2] = torch.tensor([tiny, huge])
    with head.register_forward_hook(lambda *_: given.clone()):
        logits = logits_of(model, tokens, None)
    slope, highest = float(logits[0, 0, 0]) / tiny, float(logits[0, 0, 1])
    scale, cap = float(f"{slope:.6g}"), highest if highest < slope * huge / 2 else None
    fitted = given * scale if cap is None else (given * scale / cap).tanh() * cap
    fits = logits.shape == given.shape and torch.allclose(logits, fitted, rtol=1e-5, atol=1e-6)
    return {"scale": scale, "cap": cap} if fits else None


def _packs(model: Any, tokens: Tensor) -> bool:
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    parts = tokens.split(list(_LENGTHS), dim=1)
    alone = torch.cat([logits_of(model, part, None) for part in parts], dim=1)

    def error(logits: Tensor) -> float:
        return float((logits - alone).abs().max() / alone.abs().max())

    # Run together, they must differ, or the probe could not see a leak.
    packed, together = (error(logits_of(model, tokens, each)) for each in (positions, None))
    return packed < _TOLERANCE and together > 100 * _TOLERANCE

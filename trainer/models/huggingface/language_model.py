"""Gives a causal transformers model the `forward` of a built-in language model."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainer.models.huggingface.calling import call_network, with_members
from trainer.models.huggingface.frozen import WideningLinear
from trainer.models.packing import Packing
from trainer.models.token_head import TokenHead, score_logits
from trainer.runtime.device import is_readable

_WIDENED_VALUES = 2**18


def make_language_model(model: Any, vocabulary: int, head: dict[str, Any] | None) -> nn.Module:
    """`head` is the `scale` and `cap` of the model's logits, if they are all that follows its head.

    The model's vocabulary may be rounded up from the tokenizer's, which `vocabulary` is.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("sdpa", _attention)
    if head is not None:
        layer = model.get_output_embeddings()
        layer.__class__ = WideningHead if isinstance(layer, WideningLinear) else TokenHead
        layer.vocabulary, layer.scale, layer.cap = vocabulary, head["scale"], head["cap"]

    def forward(
        self: Any, tokens: Tensor, positions: Tensor | None = None, targets: Tensor | None = None
    ) -> Any:
        if targets is not None and head is not None:
            return self.get_output_embeddings()(last_states(self, tokens, positions), targets)
        logits = logits_of(self, tokens, positions)
        logits = logits if logits.shape[-1] == vocabulary else logits[..., :vocabulary]
        return logits if targets is None else score_logits(logits, targets)

    return with_members(model, forward=forward, scores_targets=True)


def logits_of(model: Any, tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Compute the logits of the model's whole vocabulary."""
    given: dict[str, Any] = {"input_ids": tokens.long()}
    if positions is None:
        given["attention_mask"] = torch.ones_like(given["input_ids"])
    else:  # with a mask, transformers would not look for packed conversations
        given["position_ids"] = positions.long()
        if is_readable(positions) and _passes_keywords_to_attention(model):
            given["packing"] = _MaskedPacking(positions)
    return call_network(model, given, tokens.is_meta)


def last_states(model: Any, tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Run the model as far as its head, and return what the head would get."""
    return head_input(model, partial(logits_of, model, tokens, positions))


def head_input(model: Any, run: Callable[[], Any]) -> Tensor:
    """Stop `run` where it calls the model's head, and return what the head would get."""
    with model.get_output_embeddings().register_forward_pre_hook(_stop, prepend=True):
        try:
            run()
        except _ReachedHead as reached:
            return cast(Tensor, reached.args[0])
    raise RuntimeError("The model has not called its head.")


class _ReachedHead(BaseException):
    """Carries the head's input out of the model's `forward`."""


def _stop(_: nn.Module, args: tuple[Any, ...]) -> None:
    raise _ReachedHead(args[0])


class WideningHead(TokenHead, WideningLinear):
    """A frozen 16-bit head."""

    def forward(
        self, input: Tensor, targets: Tensor | None = None, bias: Tensor | None = None
    ) -> Any:
        if targets is not None or torch.is_grad_enabled() or not is_readable(input):
            return super().forward(input, targets, bias)
        # To generate. A wide copy of the whole would leave the cache, for every token.
        parts = self.weight.split(max(1, _WIDENED_VALUES // self.in_features))
        logits = torch.cat([input @ part.to(input.dtype).T for part in parts], dim=-1)
        return logits if self.bias is None else logits + self.bias


def _passes_keywords_to_attention(model: Any) -> bool:
    parameters = inspect.signature(model.network.forward).parameters.values()
    return (
        model._supports_attention_backend
        and model.config._attn_implementation == "sdpa"
        and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    )


class _MaskedPacking(Packing):
    """A packing that knows which of transformers' masks say no more than it does."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__(positions)
        self._verdicts: dict[Tensor, bool] = {}

    def equals(self, mask: Tensor) -> bool:
        """False if the mask hides more, as a sliding window does."""
        if mask not in self._verdicts:
            self._verdicts[mask] = mask.dtype == torch.bool and torch.equal(mask, self.mask())
        return self._verdicts[mask]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    packing: _MaskedPacking | None = None,
    **kwargs: Any,
) -> Any:
    """transformers' `sdpa`, but for a packed batch on a CPU, whose conversations it takes apart."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    plain = not args and all(kwargs.get(name) is None for name in ("position_bias", "softcap"))
    if packing and plain and attention_mask is not None and packing.equals(attention_mask):
        mixed = packing.attend(query, key, value, kwargs.get("dropout", 0.0), kwargs.get("scaling"))
        return mixed.transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)

"""A language model's last layer, which scores targets without ever holding all the logits."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.runtime.device import is_traced

TokenScores = dict[str, Tensor]
"""Tensors of the targets' shape, which are 0 where a target is negative.

- `log_probs`: of the target.
- `summed_log_probs`: over the whole vocabulary, for label smoothing.
- `hits`: whether the target is the likeliest token. It is there only while gradients are off.
"""

SMALL_VOCABULARY = 1024
"""Up to this size, logits take no more room than a layer's activations, and are not chunked."""
_CHUNK_VALUES = {"cpu": 2**20, "cuda": 2**26}
"""A CPU wants a chunk to stay in its cache, and a GPU wants few kernels."""
_NARROWEST_CHUNK = 512
_TRACED_CHUNKS = 8
"""A graph has code for each chunk."""


class TokenHead(nn.Linear):
    """Maps states to logits or, given `targets`, to `TokenScores`."""

    vocabulary: int | None = None
    """Only so many of the outputs are scored, if the weight is padded."""
    scale = 1.0
    cap: float | None = None
    """What is scored is `cap * tanh(scale * logits / cap)`, or `scale * logits` without a cap."""
    linear: Callable[..., Tensor] = staticmethod(functional.linear)
    """What computes the logits and their gradients."""

    def forward(
        self, input: Tensor, targets: Tensor | None = None, bias: Tensor | None = None
    ) -> Any:
        """`bias` is one that the model adds to the logits of a head without its own."""
        if targets is None:
            return super().forward(input)
        size = self.vocabulary or self.out_features
        if size <= SMALL_VOCABULARY:
            logits = super().forward(input)
            logits = logits if bias is None else logits + bias
            logits = logits if size == self.out_features else logits[..., :size]
            logits = logits if self.scale == 1 else logits * self.scale
            return score_logits(_capped(logits, self.cap), targets)
        return self._score_in_chunks(
            input.flatten(0, -2), targets, size, self.bias if bias is None else bias
        )

    def _score_in_chunks(
        self, states: Tensor, targets: Tensor, size: int, bias: Tensor | None
    ) -> TokenScores:
        wanted, rows = targets.flatten().long(), None
        if not is_traced(wanted):
            rows = (wanted >= 0).nonzero()[:, 0]  # a host sync, which spares the head all prompts
            states, wanted = states.index_select(0, rows), wanted.index_select(0, rows)
        if self.scale != 1:
            states, bias = states * self.scale, None if bias is None else bias * self.scale
        device = states.device.type
        autocasts = device != "meta" and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocasts else states.dtype
        how = _Chunking(size, self.cap, dtype, torch.is_grad_enabled(), self.linear)
        with torch.autocast(device, enabled=False) if autocasts else nullcontext():
            found = _ChunkedScores.apply(states, self.weight, bias, wanted, how)  # type: ignore[no-untyped-call]
        if rows is not None:
            found = [each.new_zeros(targets.numel()).index_copy(0, rows, each) for each in found]
        return _named(targets, *found)


def score_logits(logits: Tensor, targets: Tensor) -> TokenScores:
    """Compute `TokenScores` from whole logits."""
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    wanted, log_probs = targets.clamp(min=0).long().flatten(), logits.log_softmax(dim=1)
    hits = None if torch.is_grad_enabled() else logits.argmax(dim=1) == wanted
    picked = -functional.nll_loss(log_probs, wanted, reduction="none")
    return _named(targets, picked, log_probs.sum(dim=1), hits)


def _named(
    targets: Tensor, log_probs: Tensor, summed: Tensor, hits: Tensor | None = None
) -> TokenScores:
    real = targets >= 0
    scores = {
        "log_probs": torch.where(real, log_probs.view(targets.shape), 0),
        "summed_log_probs": torch.where(real, summed.view(targets.shape), 0),
    }
    return scores if hits is None else scores | {"hits": hits.view(targets.shape) & real}


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else (logits / cap).tanh() * cap


class _Chunking(NamedTuple):
    vocabulary: int
    cap: float | None
    dtype: torch.dtype
    """Of the matrix products."""
    trains: bool
    linear: Callable[..., Tensor]


class _Chunk(NamedTuple):
    """The logits of all the rows, for a range of the vocabulary."""

    start: int
    weight: Tensor
    logits: Tensor
    columns: Tensor
    """Each row's target, counted from `start`, as `[rows, 1]`. It holds only if `has_target`."""
    has_target: Tensor


def _chunks(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, how: _Chunking
) -> Iterator[_Chunk]:
    """Cut along the vocabulary, so that each part of the weight is read and converted once."""
    if is_traced(states):
        width = -(-how.vocabulary // _TRACED_CHUNKS)
    else:
        width = _CHUNK_VALUES[states.device.type] // max(*states.shape, 1)
        width = max(1, width // _NARROWEST_CHUNK) * _NARROWEST_CHUNK
    inputs = states.to(how.dtype)
    for start in range(0, how.vocabulary, width):
        end = min(start + width, how.vocabulary)
        part = weight[start:end].to(how.dtype)
        logits = how.linear(inputs, part, None if bias is None else bias[start:end].to(how.dtype))
        logits = _capped(logits.to(torch.promote_types(how.dtype, torch.float32)), how.cap)
        columns = (targets - start).clamp(0, end - start - 1)
        yield _Chunk(start, part, logits, columns[:, None], columns + start == targets)


class _ChunkedScores(torch.autograd.Function):
    """A softmax that is added up chunk by chunk, as in flash attention.

    The gradient of a row's log-sum-exp is the mean of the weight's rows under the softmax. For a
    frozen head the forward pass adds that up too. Otherwise the backward pass repeats the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        how: _Chunking,
    ) -> tuple[Tensor, ...]:
        frozen = how.trains and ctx.needs_input_grad[:3] == (True, False, False) and not how.cap
        wide = torch.promote_types(how.dtype, torch.float32)
        picked = summed = mass = states.new_zeros(len(states), dtype=wide)
        highest, likeliest = torch.full_like(mass, -torch.inf), torch.zeros_like(targets)
        mean_row = torch.zeros_like(states, dtype=wide) if frozen else None
        for chunk in _chunks(states, weight, bias, targets, how):
            logits = chunk.logits
            picked = torch.where(chunk.has_target, logits.gather(1, chunk.columns)[:, 0], picked)
            summed = summed + logits.sum(dim=1)
            if how.trains:
                top = logits.amax(dim=1)
            else:
                top, at = logits.max(dim=1)
                likeliest = torch.where(top > highest, at + chunk.start, likeliest)
            top = torch.maximum(top, highest)
            shrink, highest = (highest - top).exp(), top
            shares = logits.sub_(top[:, None]).exp_()
            mass = mass * shrink + shares.sum(dim=1)
            if mean_row is not None:
                mean_row.mul_(shrink[:, None]).add_(
                    how.linear(shares.to(how.dtype), chunk.weight.T)
                )
        normalizer = highest + mass.log()
        ctx.how = how
        ctx.set_materialize_grads(False)
        mean_row = None if mean_row is None else mean_row.div_(mass[:, None])
        ctx.save_for_backward(
            None if frozen else states, weight, bias, targets, normalizer, mean_row
        )
        scores = picked - normalizer, summed - how.vocabulary * normalizer
        return scores if how.trains else (*scores, likeliest == targets)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, normalizer, mean_row = ctx.saved_tensors
        how, (of_target, of_sum) = ctx.how, gradients
        of_target = (torch.zeros_like(normalizer) if of_target is None else of_target)[:, None]
        of_sum = None if of_sum is None else of_sum[:, None]
        of_normalizer = -of_target if of_sum is None else -of_target - how.vocabulary * of_sum
        if mean_row is not None:
            own_rows = weight.index_select(0, targets.clamp(min=0))
            of_states = of_target * own_rows + of_normalizer * mean_row
            if of_sum is not None:
                of_states += of_sum * weight[: how.vocabulary].sum(dim=0, dtype=mean_row.dtype)
            return of_states, None, None, None, None

        of_states, inputs = torch.zeros_like(states, dtype=normalizer.dtype), states.to(how.dtype)
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(states, weight, bias, targets, how):
            slope = None if how.cap is None else 1 - (chunk.logits / how.cap).square()
            of_logits = chunk.logits.sub_(normalizer[:, None]).exp_().mul_(of_normalizer)
            of_logits.scatter_add_(1, chunk.columns, of_target * chunk.has_target[:, None])
            of_logits = of_logits if of_sum is None else of_logits.add_(of_sum)
            of_logits = of_logits if slope is None else of_logits.mul_(slope)
            low, part = of_logits.to(how.dtype), slice(chunk.start, chunk.start + len(chunk.weight))
            of_states += how.linear(low, chunk.weight.T)
            if of_weight is not None:
                of_weight[part] = how.linear(low.T, inputs.T)
            if of_bias is not None:
                of_bias[part] = of_logits.sum(dim=0)
        return of_states, of_weight, of_bias, None, None

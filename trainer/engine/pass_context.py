"""How a training pass runs a model: in which number formats, and what it computes twice."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine.layer_choice import blocks_of, matching_layers, outermost
from trainer.engine.recompute import recomputed, segments_of
from trainer.errors import Problems, refuse
from trainer.models.bag import Bag
from trainer.runtime.calling import Forward
from trainer.runtime.noise import PositionalNoise
from trainer.schema.precision import Bf16Spec, Fp16Spec, Fp32Spec, MixedSpec
from trainer.torch_internals import tree_map_only

_LOW_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class PassContext:
    """Applies mixed precision, recomputation and positional noise to a model's training passes.

    It changes no name, parameter or hook of the model, and leaves nothing on it between passes:

        with context.installed():
            with context.forward_pass(keys):
                outputs = model(inputs)
            loss_of(outputs.float()).backward()
    """

    def __init__(
        self,
        model: nn.Module,
        precision: Fp32Spec | Bf16Spec | Fp16Spec | None = None,
        recompute: bool | Sequence[str] = False,
        kernels: type[PositionalNoise] = PositionalNoise,
    ) -> None:
        """Refuses patterns that match no layer."""
        self._kernels = kernels
        self._low_type = _LOW_TYPES.get(precision.type) if precision else None
        self._low_by_default = not (isinstance(precision, MixedSpec) and precision.only)
        self._wrappers: list[tuple[nn.Module, Forward]] = []
        """Innermost first. Each takes the layer's `forward`, and then its arguments."""
        problems = Problems()
        if isinstance(precision, MixedSpec):
            with problems.collect():
                kept = matching_layers(model, precision.keep_fp32, "precision.keep_fp32")
                self._wrappers += [(layer, self._in_fp32) for layer in kept]
            with problems.collect():
                low = outermost(matching_layers(model, precision.only, "precision.only"))
                self._wrappers += [(layer, self._in_low_type) for layer in low]
        if recompute:
            with problems.collect():
                self._wrappers += self._recomputing(model, recompute)
        problems.raise_if_any()

    def installed(self) -> AbstractContextManager[None]:
        """Wrap the chosen layers, for one or more forward passes and their backward passes."""
        return self._wrapped_layers() if self._wrappers else nullcontext()

    @contextmanager
    def _wrapped_layers(self) -> Iterator[None]:
        with ExitStack() as undo:
            for layer, wrapper in self._wrappers:
                own = vars(layer)
                if "forward" in own:
                    undo.callback(own.__setitem__, "forward", own["forward"])
                else:
                    undo.callback(own.pop, "forward")
                own["forward"] = partial(wrapper, layer.forward)
            yield

    @contextmanager
    def forward_pass(self, keys: Tensor, noise: PositionalNoise | None = None) -> Iterator[None]:
        """Turn on autocast and positional noise, for the model alone and not the loss.

        `keys` are the examples' keys for noise. A rank with a part of the model brings its `noise`.
        """
        self._keys = keys
        self._noise = noise or self._kernels(keys)
        with self._autocast(self._low_by_default), self._noise:
            yield

    def _autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        if self._low_type is None:
            return nullcontext()
        # With the cache, the gradients of a weight that is used twice would add up in the low type.
        return torch.autocast(self._keys.device.type, self._low_type, enabled, cache_enabled=False)

    def _in_fp32(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with self._autocast(False):
            return forward(*self._widened(args), **self._widened(kwargs))

    def _in_low_type(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with self._autocast(True):
            return self._widened(forward(*args, **kwargs))

    def _widened(self, values: Any) -> Any:
        return tree_map_only(
            Tensor, lambda t: t.float() if t.dtype == self._low_type else t, values
        )

    def _recomputing(
        self, model: nn.Module, choice: bool | Sequence[str]
    ) -> list[tuple[nn.Module, Forward]]:
        if isinstance(model, Bag):
            return [each for one in model.fold_members for each in self._recomputing(one, choice)]
        if isinstance(choice, bool):
            parts = blocks_of(model)
        else:
            parts = outermost(matching_layers(model, choice, "recompute"))
        if parts:
            return [(part, partial(self._recomputed, part)) for part in parts]
        if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
            return [(model, partial(self._by_segments, segments_of(model)))]
        raise refuse(
            "recompute",
            "This model has no stack of blocks. Name the layers to recompute, as in "
            f"recompute=[NAME]. It has: {', '.join(dict(model.named_children())) or 'none'}.",
        )

    def _recomputed(self, part: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return recomputed(part, forward, self._noise, *args, **kwargs)

    def _by_segments(self, segments: list[nn.Sequential], _: Forward, values: Any) -> Any:
        *early, last = segments
        for segment in early:
            values = self._recomputed(segment, segment, values)
        return last(values)  # the backward pass needs its activations at once

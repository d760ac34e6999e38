"""Records the operators of one call, and runs them again on the same tensors.

A small model's eager pass is mostly Python, autograd, views and allocations. A replay has none of
them, and needs no compiler. It is right only for code that does the same on every call.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from trainer.runtime.calling import map_tensors, tensors_in
from trainer.torch_internals import (
    TorchDispatchMode,
    below_autograd,
    kernel_of,
    no_dispatch_modes,
    schema_of,
)

_Result = TypeVar("_Result")

aten = torch.ops.aten

_CONSTANTS = {
    *(aten.ones_like.default, aten.zeros_like.default, aten.scalar_tensor.default),
    *(aten.arange.default, aten.arange.start, aten.zeros.default, aten.ones.default),
}
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_seeded,
}
_recorder: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


def is_recording() -> bool:
    return _recorder.get() is not None


def as_one_operator(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a function that may read its tensors' values. A replay calls it again, as a whole."""
    if (recorder := _recorder.get()) is None:
        return function(*arguments)
    with no_dispatch_modes():
        compute = partial(function, *map_tensors(Tensor.detach, arguments))
        place = (result := compute()).detach()
    recorder.calls.append(lambda: place.copy_(compute()))
    return result


class Replay(Generic[_Result]):
    """Repeats a function of tensors. Each call fills the first call's result anew."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        """Call `function` once. Raises `NotImplementedError` if its values steer it."""
        token = _recorder.set(recorder := _Recorder())
        try:
            with recorder:
                self._result = function()
        finally:
            _recorder.reset(token)
        kept = {at for at, place in recorder.constants.items() if place not in recorder.changed}
        self._calls = [call for at, call in enumerate(recorder.calls) if at not in kept]
        self._constants = [recorder.calls[at] for at in kept]  # so that their memory stays theirs

    def __call__(self) -> _Result:
        with below_autograd():
            for call in self._calls:
                call()
        return self._result


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self.constants: dict[int, int] = {}
        """For each call that needs no input's values, by its number, where its result lies."""
        self.changed: set[int] = set()
        """Where the arguments of operators that work in place lie."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import it

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if _UNREPEATABLE.intersection(func.tags):
            raise NotImplementedError(f"{func} cannot be replayed")
        result = func(*args, **(kwargs or {}))
        args, kwargs, outputs = map_tensors(Tensor.detach, (args, kwargs or {}, result))
        given = {_address(tensor) for tensor in tensors_in((args, kwargs))}
        is_new = (_address(each) not in given for each in tensors_in(outputs))
        if schema_of(func).is_mutable:
            self.calls.append(partial(kernel_of(func), *args, **kwargs))
            self.changed |= given
        elif any(is_new):  # a view follows its base by itself
            refill = _refilling(func, args, kwargs, outputs)
            if func in _CONSTANTS:
                self.constants[len(self.calls)] = _address(outputs)
            self.calls.append(refill)
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refilling(func: Any, args: Sequence[Any], kwargs: Any, outputs: Any) -> Callable[[], object]:
    """Make a call that puts an operator's results where they lay when it was recorded."""
    each = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if (found := _out_variant(func)) and all(isinstance(output, Tensor) for output in each):
        variant, names = found
        return partial(kernel_of(variant), *args, **kwargs, **dict(zip(names, each, strict=True)))
    compute, places = partial(kernel_of(func), *args, **kwargs), tensors_in(outputs)
    if isinstance(outputs, Tensor):
        return lambda: outputs.copy_(compute())

    def refill() -> None:
        for place, value in zip(places, tensors_in(compute()), strict=True):
            place.copy_(value)

    return refill


@cache
def _out_variant(func: Any) -> tuple[Any, list[str]] | None:
    """The overload that takes the same arguments and writes into others, with their names."""
    wanted = [(each.name, each.type) for each in schema_of(func).arguments]
    for name in func.overloadpacket.overloads():
        arguments = schema_of(variant := getattr(func.overloadpacket, name)).arguments
        outputs = [each.name for each in arguments if each.is_out]
        if outputs and wanted == [(each.name, each.type) for each in arguments if not each.is_out]:
            return variant, outputs
    return None

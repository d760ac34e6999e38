"""A model's initial weights, one tensor at a time, with the very values of a whole build.

The model is built for real, once, while every operation on a large tensor is noted with the random
generator's state, and the tensor's memory is given back. A tensor is made again by replaying the
operations that it came from.
"""

import copy
import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from trainer.runtime.device import drop_pages
from trainer.torch_internals import TorchDispatchMode, no_dispatch_modes, tree_leaves, tree_map

_LARGE_BYTES = 2**16
_RESIDENT_BYTES = 2**24
_OVERWRITING = {"normal_", "uniform_", "fill_", "zero_", "copy_"}
_PAST_THE_DISPATCHER = {Tensor.numpy, Tensor.tolist, Tensor.__array__}


def with_parameters(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy of `model` with other parameters, which are tied and frozen as its own are."""
    memo = {id(p): nn.Parameter(replace(p), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, memo)


class InitialWeights:
    """Records how a model is initialized, and makes any one parameter again on demand."""

    def __init__(self, build: Callable[[], nn.Module]) -> None:
        recorder = _Recorder()
        with _NumpyGuard(recorder), recorder:
            built = build()
        self._sources = {name: recorder.note(p.detach()) for name, p in built.named_parameters()}
        recorder.release_all_but([p.untyped_storage() for p in built.parameters()])
        self.model = with_parameters(built, lambda p: torch.empty_like(p, device="meta"))
        """Its parameters are on the meta device, and its buffers are real."""

    def value(self, name: str) -> Tensor:
        """Return the initial value of a whole parameter, which the caller must not change."""
        source = self._sources[name]
        return source if isinstance(source, Tensor) else source.on(_replay(source.store))

    def loading(self) -> TorchFunctionMode:
        """A context in which a copy into a parameter of `model` sets its initial value."""
        names = {p.untyped_storage(): name for name, p in self.model.named_parameters()}
        return _Loading(names, self._sources)


class _Loading(TorchFunctionMode):
    def __init__(self, names: dict[UntypedStorage, str], sources: dict[str, Any]) -> None:
        super().__init__()
        self._names = names
        self._sources = sources

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and (name := self._names.get(args[0].untyped_storage())):
            self._sources[name] = args[1].detach()
        return func(*args, **kwargs or {})


@dataclass(eq=False)
class _Store:
    """Stands for a large storage."""

    size: int
    writer: "_RecordedCall | None" = None
    """The latest."""


@dataclass(frozen=True)
class _View:
    store: _Store
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    def on(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.geometry)


@dataclass(eq=False)
class _RecordedCall:
    """One recorded operation on large tensors."""

    number: int
    operation: Any
    arguments: Any
    """With a `_View` for each large tensor, and a copy of each small one."""
    needs: list["_RecordedCall"]
    generator: torch.Generator
    random_state: Tensor | None
    made: dict[int, _Store] = field(default_factory=dict)
    """By the position among its results."""

    def repeat(self, storages: dict[_Store, UntypedStorage]) -> None:
        def real(leaf: Any) -> Any:
            if not isinstance(leaf, _View):
                return leaf.clone() if isinstance(leaf, Tensor) else leaf
            if leaf.store not in storages:
                storages[leaf.store] = UntypedStorage(leaf.store.size)
            return leaf.on(storages[leaf.store])

        args, kwargs = tree_map(real, self.arguments)
        present = self.generator.get_state()
        if self.random_state is not None:
            self.generator.set_state(self.random_state)
        results = tree_leaves(self.operation(*args, **kwargs))
        self.generator.set_state(present)
        storages |= {store: results[at].untyped_storage() for at, store in self.made.items()}


@torch.no_grad()
def _replay(store: _Store) -> UntypedStorage:
    needed: set[_RecordedCall] = set()
    pending = [store.writer] if store.writer else []
    while pending:
        if (call := pending.pop()) not in needed:
            needed.add(call)
            pending += call.needs
    storages: dict[_Store, UntypedStorage] = {}
    for call in sorted(needed, key=lambda call: call.number):
        call.repeat(storages)
    return storages[store]


class _Recorder(TorchDispatchMode):
    """Records operations on large tensors, and frees the memory of those least recently used."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores: WeakKeyDictionary[UntypedStorage, _Store] = WeakKeyDictionary()
        self._resident: dict[UntypedStorage, None] = {}
        """Those whose memory has not been given back, from the least recently used."""
        self._calls = 0

    def note(self, leaf: Any) -> Any:
        """Return what a record holds for an argument: a `_View` if it is large, or else a copy."""
        if not isinstance(leaf, Tensor):
            return leaf
        if store := self._stores.get(leaf.untyped_storage()):
            return _View(store, leaf.dtype, (leaf.storage_offset(), leaf.shape, leaf.stride()))
        return leaf.clone()

    def release(self, storage: UntypedStorage) -> None:
        """Restore a storage's values, and stop recording it."""
        if storage in self._stores:
            self._fetch(storage)
            del self._stores[storage], self._resident[storage]

    def release_all_but(self, storages: Sequence[UntypedStorage]) -> None:
        for storage in set(self._stores) - set(storages):
            self.release(storage)
        self._evict(down_to=0, kept=())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name == "set_" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        overwrites = name in _OVERWRITING and _fills_its_storage(args[0])
        read = self._noted((args[1:] if overwrites else args, kwargs))
        written = self._noted(_mutated(func, args, kwargs))
        for storage in read:
            self._fetch(storage)
        generator = kwargs.get("generator") or torch.default_generator
        call = _RecordedCall(
            self._calls,
            func,
            tree_map(self.note, (args, kwargs)),
            [writer for storage in read if (writer := self._stores[storage].writer)],
            generator,
            generator.get_state() if torch.Tag.nondeterministic_seeded in func.tags else None,
        )
        self._calls += 1
        given = set(_storages((args, kwargs)))
        results = func(*args, **kwargs)
        for position, result in enumerate(tree_leaves(results)):
            for storage in _storages(result):
                if storage not in given and storage.nbytes() >= _LARGE_BYTES:
                    call.made[position] = self._stores[storage] = _Store(storage.nbytes())
                    written.append(storage)
        for storage in written:
            self._stores[storage].writer = call
            self._resident[storage] = None
        self._evict(_RESIDENT_BYTES, kept=[*read, *written])
        return results

    def _noted(self, tree: Any) -> list[UntypedStorage]:
        return [storage for storage in _storages(tree) if storage in self._stores]

    def _fetch(self, storage: UntypedStorage) -> None:
        if storage in self._resident:
            del self._resident[storage]
        else:
            values = _replay(self._stores[storage])
            ctypes.memmove(storage.data_ptr(), values.data_ptr(), values.nbytes())
        self._resident[storage] = None

    def _evict(self, down_to: int, kept: Sequence[UntypedStorage]) -> None:
        excess = sum(storage.nbytes() for storage in self._resident) - down_to
        for storage in list(self._resident):
            if excess > 0 and storage not in kept:
                excess -= storage.nbytes()
                drop_pages(storage.data_ptr(), storage.nbytes())
                del self._resident[storage]


class _NumpyGuard(TorchFunctionMode):
    """Stops the recording of a tensor that numpy gets, as numpy's operations cannot be seen."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PAST_THE_DISPATCHER:
            with no_dispatch_modes():
                self._recorder.release(args[0].untyped_storage())
        return func(*args, **kwargs or {})


def _storages(tree: Any) -> list[UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]


def _mutated(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[position] if position < len(args) else kwargs.get(formal.name)
        for position, formal in enumerate(operation._schema.arguments)
        if formal.alias_info and formal.alias_info.is_write
    ]


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()

"""Reads the examples of a `data._target_` as arrays, with the global generators seeded for each."""

import hashlib
import inspect
import math
import os
import random
import struct
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset

from trainer.data.sources import Arrays
from trainer.errors import Problems, did_you_mean, refuse
from trainer.plugins import Plugin, describe
from trainer.schema.data.custom import CustomDataSpec
from trainer.signature import INPUTS, TARGET
from trainer.wording import listing, quoted

KEY = "data._target_"
EVALUATION = -1
"""In place of a training key: the example as it is every time."""
HASH, HAS_NAN = "<hash>", "<nan>"
"""What a summary says of an example's inputs."""

Job = Literal["example", "summary", "labels"]
"""What to read: inputs and label; all but the inputs, and their hash; or `read_labels` alone."""

_NUMBERS = "biuf"
_WIDENED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}
"""torch can do next to nothing with these."""
_LARGEST = np.finfo(np.float32).max
_MOST_LABEL_VALUES = 2**24
_SMALL_LABEL = 1_000
_FEWEST_PLACES = 16


class ExampleError(Exception):
    """An example cannot be read or used. The message names it."""


def seed_generators(python: int, numpy: int, pytorch: int) -> None:
    random.seed(python)
    np.random.seed(numpy % 2**32)
    torch.default_generator.manual_seed(pytorch)


@contextmanager
def isolated() -> Iterator[None]:
    """Run a dataset's code as a reader process does: on one thread, and unseen by the model."""
    threads = torch.get_num_threads()
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if threads > 1:
            torch.set_num_threads(threads)


class UserDataset:
    """A `data._target_`, whose first example settles the fields, shapes and types of all.

    A pair has the fields `INPUTS` and `TARGET`. Each process builds an instance of its own, as an
    open file cannot be shared with a fork.
    """

    def __init__(self, spec: CustomDataSpec) -> None:
        self.spec = spec
        self._plugin = Plugin("data", spec)
        # An inherited instance is kept, so that no fork runs its `__del__`.
        self._instances: dict[int, Any] = {}
        with isolated():
            instance = self.instance()
            if not (length := len(instance)):
                raise refuse(KEY, f"{spec.target} has no examples.")
            self.length = length
            self.has_read_labels = callable(getattr(instance, "read_labels", None))
            self._takes_training = _takes_training(instance)
            first = self._get(instance, 0, EVALUATION)
        self.is_mapping = isinstance(first, Mapping)
        self.label = spec.label if self.is_mapping else TARGET if _is_pair(first) else None
        named = self.label, *((spec.group, spec.time, spec.weight) if self.is_mapping else ())
        self.columns = [name for name in dict.fromkeys(named) if name]
        """The fields that are no inputs, and are read at the start."""
        given = self._fields(first, 0)
        self._check_keys(given)
        arrays = {name: self._array(name, value) for name, value in given.items()}
        self.first = {
            name: array
            for name, array in arrays.items()
            if array is not None and (name in self.columns or array.dtype.kind in _NUMBERS)
        }
        self.inputs = [name for name in self.first if name not in self.columns]
        self.unused = [name for name in given if name not in self.first]
        self._check_first(given)

    def __len__(self) -> int:
        return self.length

    def instance(self) -> Any:
        """This process's instance of the user's class."""
        if os.getpid() not in self._instances:
            self._instances[os.getpid()] = self.new_instance()
        return self._instances[os.getpid()]

    def new_instance(self) -> Any:
        seed_generators(*[self.spec.split_seed] * 3)
        made = self._plugin.create()
        if isinstance(made, IterableDataset | DataLoader):
            reason = (
                "It gives examples in an order of its own, which a resume could not repeat. Give a "
                "dataset with __len__ and __getitem__: batches and their order are made for you."
            )
            raise refuse(KEY, reason)
        if not isinstance(made, Sized):
            reason = (
                f"It gives a {type(made).__name__}, not a dataset with __len__ and __getitem__."
            )
            raise refuse(KEY, reason)
        return made

    def read(
        self,
        job: Job,
        indices: Sequence[int],
        keys: Sequence[int],
        on_example: Callable[[int], None] = lambda index: None,
        instance: Any = None,
    ) -> Arrays:
        """Read and stack some examples. `on_example` is called before each."""
        instance = self.instance() if instance is None else instance
        found = []
        for index, key in zip(indices, keys, strict=True):
            on_example(index)
            if job == "labels":
                found.append(self._thinned(self._labels(instance, index), index))
                continue
            given = self._fields(self._get(instance, index, key), index)
            if job == "example":
                found.append(self._checked(given, [*self.inputs, self.label], index))
            else:
                found.append(self._summary(self._checked(given, [*self.first], index), index))
        return {name: np.stack([each[name] for each in found]) for name in found[0]}

    @property
    def label_places(self) -> int | None:
        """How many places of each label the start keeps, if the labels are too large to hold."""
        size = self.first[self.label].size if self.label else 0
        places = max(_FEWEST_PLACES, _MOST_LABEL_VALUES // self.length)
        return places if size > max(places, _SMALL_LABEL) else None

    def _get(self, instance: Any, index: int, key: int) -> Any:
        with _seeded_example(index, key):
            if self._takes_training:
                return instance.__getitem__(index, training=key != EVALUATION)
            return instance[index]

    def _labels(self, instance: Any, index: int) -> Arrays:
        with _seeded_example(index, EVALUATION):
            given = instance.read_labels(index)
        if self.is_mapping and not isinstance(given, Mapping):
            raise ExampleError(f"For example {index:,}, read_labels gives no mapping.")
        return self._checked(given if self.is_mapping else {TARGET: given}, self.columns, index)

    def _fields(self, example: Any, index: int) -> Mapping[str, Any]:
        if isinstance(example, Mapping) != self.is_mapping:
            what = "no mapping" if self.is_mapping else "a mapping"
            raise ExampleError(f"Example {index:,} is {what}, unlike the first.")
        if isinstance(example, Mapping):
            return example
        parts = example if isinstance(example, tuple | list) else [example]
        if len(parts) not in (1, 2):
            raise ExampleError(
                f"Example {index:,} has {len(parts)} parts, and so is not a pair of an input and a "
                "label. For more fields, return a mapping, and name the target in data.label."
            )
        if len(parts) == 2 and not self.label:
            raise ExampleError(f"Example {index:,} has a label, and the first one has none.")
        return dict(zip((INPUTS, TARGET), parts, strict=False))

    def _array(self, name: str, value: Any) -> NDArray[Any] | None:
        """Copy a field to an array, if it can be one. The dataset may reuse its own buffer."""
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        try:
            array = np.array(value.isoformat() if isinstance(value, date) else value, order="C")
        except (ValueError, TypeError, RuntimeError):
            return None
        if array.dtype.kind not in f"{_NUMBERS}SUM":
            return None
        if name in self.columns:
            return array.reshape(()) if array.size == 1 else array
        if not self.is_mapping:
            return array if array.ndim else array.reshape(1)
        if array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
            return array.astype(np.float32)  # Python's floats, as `torch.tensor` reads them
        wanted = _WIDENED.get(array.dtype.name) if array.dtype.kind == "u" else None
        return array.astype(wanted or array.dtype.newbyteorder("="), copy=False)

    def _checked(self, given: Mapping[str, Any], names: Sequence[str | None], index: int) -> Arrays:
        arrays = {}
        for name in filter(None, names):
            if name not in given:
                raise ExampleError(f"Example {index:,} lacks {self.title(name)}.")
            array, first = self._array(name, given[name]), self.first[name]
            if array is None or not self._is_like(name, array, first):
                found = f"a {type(given[name]).__name__}" if array is None else _form(array)
                raise ExampleError(
                    f"In example {index:,}, {self.title(name)} is {found}, and in the first "
                    f"{_form(first)}. Crop, pad or convert them all alike."
                )
            arrays[name] = array
        values = None if self.is_mapping else arrays.get(INPUTS)
        if values is not None and values.dtype.kind == "f" and (np.abs(values) > _LARGEST).any():
            reason = f"is infinite, or beyond {_LARGEST:.1e}. Make it NaN if it is unknown."
            raise ExampleError(f"In example {index:,}, a value {reason}")
        return arrays

    def _is_like(self, name: str, array: NDArray[Any], first: NDArray[Any]) -> bool:
        if name not in self.columns:
            return (array.shape, array.dtype) == (first.shape, first.dtype)
        kinds = {array.dtype.kind, first.dtype.kind}
        return array.shape == first.shape and (len(kinds) == 1 or kinds <= set(_NUMBERS))

    def _summary(self, arrays: Arrays, index: int) -> Arrays:
        content, has_nan = hashlib.sha256(), False
        for name in sorted(self.inputs):
            content.update((values := arrays.pop(name)).tobytes())
            has_nan = has_nan or (values.dtype.kind == "f" and bool(np.isnan(values).any()))
        facts = {HASH: np.frombuffer(content.digest(), np.uint64)[0], HAS_NAN: has_nan}
        return self._thinned(arrays, index) | {name: np.array(v) for name, v in facts.items()}

    def _thinned(self, arrays: Arrays, index: int) -> Arrays:
        """Keep `label_places` of the label, which are others in each example."""
        if not (self.label and (places := self.label_places)):
            return arrays
        flat = arrays[self.label].ravel()
        shift = int(index * (math.sqrt(5) - 1) / 2 % 1 * flat.size)
        kept = flat[(np.arange(places) * flat.size // places + shift) % flat.size]
        if flat.dtype.kind != "f":
            kept[0] = flat.max()  # so that no class is missed, however rare
        return arrays | {self.label: kept}

    def title(self, name: str) -> str:
        """Name a field in a message."""
        if self.is_mapping:
            return f"the field {quoted(name)}"
        return "the input" if name == INPUTS else "the label"

    def _check_keys(self, given: Mapping[Any, Any]) -> None:
        if not all(isinstance(name, str) and name for name in given):
            raise ExampleError("The fields of example 0 must be named by text.")
        problems = Problems()
        for key in ("label", "group", "time", "weight"):
            if (name := getattr(self.spec, key)) is None:
                continue
            if not self.is_mapping:
                reason = "It names a column, and only examples that are mappings have such fields."
                problems.add(f"data.{key}", reason)
            elif name not in given:
                problems.add(
                    f"data.{key}",
                    f"The examples have no field {quoted(name)}.{did_you_mean(name, given)}\n"
                    f"Their fields: {listing([*given])}",
                )
        problems.raise_if_any()

    def _check_first(self, given: Mapping[str, Any]) -> None:
        for name in self.columns:
            array = self.first.get(name)
            if name != self.label:
                fits, wanted = array is not None and not array.ndim, "one number, text or date"
            else:
                kinds = _NUMBERS if array is None or array.ndim else f"{_NUMBERS}SU"
                fits = array is not None and array.size > 0 and array.dtype.kind in kinds
                wanted = "one text, one number, or an array of numbers"
            if not fits:
                found = f"a {type(given[name]).__name__}" if array is None else _form(array)
                raise ExampleError(f"In example 0, {self.title(name)} is {found}, not {wanted}.")
        if not any(self.first[name].size for name in self.inputs):
            raise ExampleError(
                "Example 0 has no input that is an array of numbers. An example is such an array, "
                "a pair of one and a label, or a mapping of them."
            )


@contextmanager
def _seeded_example(index: int, key: int) -> Iterator[None]:
    """Seed the generators for one reading of an example, and name it if that fails."""
    # Three seeds: from the same one, numpy and torch would draw the same bits.
    digest = hashlib.blake2b(struct.pack("<qq", index, key), digest_size=12).digest()
    seed_generators(*struct.unpack("<III", digest))
    try:
        yield
    except Exception as error:
        frames = (f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__)
        place = next((f" ({Path(f.filename).name}, line {f.lineno})" for f in frames), "")
        raise ExampleError(f"Example {index:,} raised {describe(error)}{place}") from error


def _takes_training(instance: Any) -> bool:
    with suppress(AttributeError, ValueError):  # it has no such method, or that is written in C
        return "training" in inspect.signature(instance.__getitem__).parameters
    return False


def _is_pair(example: Any) -> bool:
    return isinstance(example, tuple | list) and len(example) == 2


def _form(array: NDArray[Any]) -> str:
    return f"{'text' if array.dtype.kind in 'SU' else array.dtype.name} {list(array.shape)}"

"""A third-party dataset. It is read once into arrays, and is arrays from there on."""

import random
import sys
import tempfile
from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.arrays import source as arrays
from trainer.data.dataset import Dataset
from trainer.data.preprocessing import Preprocessing
from trainer.errors import InputError, refuse
from trainer.plugins import Plugin, describe
from trainer.schema.data import ArraysSpec
from trainer.schema.data.custom import CustomDataSpec


def prepare(spec: CustomDataSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    plugin = Plugin("data", spec)
    _seed_generators(spec.split_seed)
    examples = plugin.create_a(Sized)
    if not len(examples):
        raise refuse("data._target_", f"{spec.target} has no examples.")
    with tempfile.TemporaryDirectory(prefix="train-") as scratch:
        folder = Path(scratch) / spec.target
        folder.mkdir()
        _write(examples, folder)
        splits = spec.model_dump(include={"valid", "test", "split_seed", "allow_drift"})
        as_arrays = ArraysSpec(path=str(folder / "x.npy"), normalize=False, **splits)
        return arrays.prepare(as_arrays, task_type, fitted)


def _seed_generators(seed: int) -> None:
    """A resume must read the same examples."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _write(examples: Any, folder: Path) -> None:
    inputs, labels = None, []
    for index in range(len(examples)):
        values, label = _pair(examples, index)
        if inputs is None:
            shape = (len(examples), *values.shape)
            inputs = np.lib.format.open_memmap(folder / "x.npy", "w+", values.dtype, shape)
        if (values.shape, values.dtype) != (inputs.shape[1:], inputs.dtype):
            raise refuse(
                "data._target_",
                f"The input of example {index:,} is {values.dtype} {list(values.shape)}, "
                f"and the first one's {inputs.dtype} {list(inputs.shape[1:])}.",
            )
        inputs[index] = values
        labels.append(label)
    np.save(folder / "y.npy", np.array(labels), allow_pickle=False)


def _pair(examples: Any, index: int) -> tuple[NDArray[Any], float]:
    try:
        example = examples[index]
        if isinstance(example, tuple | list) and len(example) == 2:
            values, label = (np.asarray(part) for part in example)
            if values.dtype.kind in "biuf" and label.dtype.kind in "biuf" and label.size == 1:
                return values, label.item()
        raise refuse(
            "data._target_", f"Example {index:,} is not a pair of an array and one number."
        )
    except InputError:
        raise
    except Exception as error:
        raise refuse("data._target_", f"Example {index:,} raised {describe(error)}") from None

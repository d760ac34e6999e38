"""`data._target_`: a third-party dataset, which is read once and then treated as arrays."""

import random
import sys
import tempfile
from collections.abc import Sized
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.readers.arrays import ArraysReader
from trainer.data.readers.base import ReadContext
from trainer.errors import refuse
from trainer.plugins import Plugin, describe
from trainer.schema.data import ArraysSpec
from trainer.schema.data.base import SplitSpec
from trainer.schema.data.custom import CustomDataSpec

_KEY = "data._target_"


class CustomReader(ArraysReader):
    """Writes the examples into a temporary folder, and reads them from there."""

    def __init__(self, spec: CustomDataSpec, context: ReadContext) -> None:
        for name in ("group", "time", "weight"):
            if getattr(spec, name) is not None:
                reason = "It names a column, and pairs of an input and a label have none."
                raise refuse(f"data.{name}", reason)
        plugin = Plugin("data", spec)
        _seed_generators(spec.split_seed)
        examples = plugin.create_a(Sized)
        if not len(examples):
            raise refuse(_KEY, f"{spec.target} has no examples.")
        needs_label = bool(context.fitted.label) if context.fitted else context.request.required
        with ExitStack() as stack:
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="train-")), spec.target
            )
            folder.mkdir()
            label = "y" if _write(examples, folder, needs_label) else None
            self._scratch = stack.pop_all()
        keys = spec.model_dump(include={*SplitSpec.model_fields})
        keys["valid"] = None if spec.folds else spec.valid
        path = str(folder / "x.npy")
        super().__init__(ArraysSpec(path=path, label=label, normalize=False, **keys), context)

    def close(self) -> None:
        self._scratch.close()


open_reader = CustomReader


def _seed_generators(seed: int) -> None:
    """Seed the global generators, so that a resume reads the same examples."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _write(examples: Any, folder: Path, needs_label: bool) -> bool:
    """Write `x.npy`, and `y.npy` if the examples have labels. Returns whether they do."""
    inputs, labels = None, []
    for index in range(len(examples)):
        values, label = _example(examples, index, needs_label)
        if inputs is None:
            shape, needs_label = (len(examples), *values.shape), label is not None
            inputs = np.lib.format.open_memmap(folder / "x.npy", "w+", values.dtype, shape)
        if (values.shape, values.dtype) != (inputs.shape[1:], inputs.dtype):
            raise refuse(
                _KEY,
                f"The input of example {index:,} is {values.dtype} {list(values.shape)}, "
                f"and the first one's {inputs.dtype} {list(inputs.shape[1:])}.",
            )
        if label is not None and not needs_label:
            raise refuse(_KEY, f"Example {index:,} has a label, and the first one has none.")
        inputs[index] = values
        labels.append(label)
    if needs_label:
        np.save(folder / "y.npy", np.array(labels), allow_pickle=False)
    return needs_label


def _example(examples: Any, index: int, needs_label: bool) -> tuple[NDArray[Any], float | None]:
    try:
        example = examples[index]
        parts = example if isinstance(example, tuple | list) else [example]
        if len(parts) == 2 or (len(parts) == 1 and not needs_label):
            values, *label = arrays = [np.asarray(part) for part in parts]
            if all(each.dtype.kind in "biuf" for each in arrays) and all(
                each.size == 1 for each in label
            ):
                return values, label[0].item() if label else None
    except Exception as error:
        raise refuse(_KEY, f"Example {index:,} raised {describe(error)}") from None
    wanted = "a pair of an array and one number"
    raise refuse(
        _KEY, f"Example {index:,} is not {wanted if needs_label else f'an array, or {wanted}'}."
    )

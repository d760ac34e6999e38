"""`data=arrays`."""

from typing import Literal

from trainer.schema.base import DataClues, Suitability, Text
from trainer.schema.data.base import PresplitDataSpec


class ArraysSpec(PresplitDataSpec):
    """Arrays in npy, npz or safetensors files, with an example along the first axis."""

    type: Literal["arrays"] = "arrays"

    inputs: Text | None = None
    """The name of the array of inputs, if it is not a usual one such as `x` or `X_train`."""

    label: Text | None = None
    """The name of the array of labels, likewise. An npy file lies beside that of the inputs.

    A label may have any shape: numbers, or a class number for each place, with -1 for none.
    """

    normalize: bool | Literal["last_axis"] = True
    """Standardize by the training split: each number of a vector apart, larger examples whole.

    `last_axis` goes by each index of the last axis, as suits time × sensors. With `false`, a
    model of your own gets integers of 32 or 64 bits as integers.
    """

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        is_array = data.name.endswith((".npy", ".npz", ".safetensors")) or data.folder == "arrays"
        return Suitability.BEST if is_array else Suitability.POSSIBLE

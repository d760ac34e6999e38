"""Shows encoded training examples as a person can read them."""

from collections.abc import Sequence

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from trainer.callbacks.summary import values
from trainer.data import Dataset
from trainer.signature import INPUTS, ImageInputs


def show(dataset: Dataset, rows: Sequence[int]) -> list[Summary.Value]:
    """A table with a row for each training example, and their pictures if they are pictures."""
    fitted, chosen = dataset.preprocessing, np.array(rows)
    examples = dataset.train.take(chosen)
    origins, files = dataset.train.locate(chosen)
    shown = [("file", files)] if files else []
    shown += [("origin", list(map(str, origins))), *fitted.show(examples)]
    lines = list(zip(*([name, *cells] for name, cells in shown), strict=True))
    pictures = list(examples[INPUTS]) if isinstance(fitted.signature.inputs, ImageInputs) else []
    return [
        values.table("inputs/examples", lines),
        *(values.picture(f"inputs/{at}", pixels) for at, pixels in enumerate(pictures)),
    ]

"""From files to arrays. Imports no torch, so the supervisor can prepare data and then fork."""

import pyarrow as pa

from trainer.data.dataset import Dataset, Split
from trainer.data.table.examples import read_examples, read_inputs
from trainer.data.preprocessing import Preprocessing
from trainer.data.table import prepare_table
from trainer.spec.data import DataSpec

__all__ = ["Dataset", "Preprocessing", "Split", "prepare", "read_examples", "read_inputs"]


def prepare(spec: DataSpec, task_type: str, fitted: Preprocessing | None = None) -> Dataset:
    """Read, split and encode the data. `task_type` may be `auto`.

    With `fitted`, as on resume, nothing is fitted again, and data that differs is refused.
    """
    dataset = prepare_table(spec, task_type, fitted)
    # Arrow would keep the memory of the parsed text for as long as the run lasts.
    pa.default_memory_pool().release_unused()
    return dataset

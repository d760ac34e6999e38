"""The examples to predict, of which only a block has to be in memory at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainer.data import Preprocessing, read_inputs
from trainer.data.table.examples import open_inputs
from trainer.schema.data import DataSpec


@dataclass(frozen=True)
class InputRows:
    count: int
    take: Callable[[slice], NDArray[Any]]
    carried: dict[str, list[str]]
    """Columns of text that the predictions repeat."""


def open_rows(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> InputRows:
    """Every example is checked first. A table's inputs are not cached, as they are used once."""
    if fitted.features.type == "table":
        matrix, numbers, carried = open_inputs(spec, path, key, fitted, notices)
        return InputRows(len(numbers), lambda rows: matrix.take(numbers[rows]), carried)
    inputs, carried = read_inputs(spec, path, key, fitted, notices)
    return InputRows(len(inputs), lambda rows: inputs[rows], carried)

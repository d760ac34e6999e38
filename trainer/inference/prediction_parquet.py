"""Writes a task's answers as a Parquet file, with the columns that a table of text would have."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.errors import refuse
from trainer.inference.prediction_table import apart_from, flat_columns
from trainer.tasks.base import Answers

PARQUET = ".parquet"
_GROUP_BYTES = 2**26


def write_parquet(
    file: BinaryIO, passes: Iterable[Answers], carried: Mapping[str, list[str]]
) -> None:
    """Write the carried columns as text, and then the answers with their own types."""
    try:
        groups = _row_groups(_tables(passes, carried))
        first = next(groups)
        with pq.ParquetWriter(file, first.schema) as writer:
            for group in chain([first], groups):
                writer.write_table(group.cast(first.schema))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise refuse("output", f"An answer is not of one type: {error}. Write a .csv.") from None


def _tables(passes: Iterable[Answers], carried: Mapping[str, list[str]]) -> Iterator[pa.Table]:
    done = 0
    for answers in passes:
        own = flat_columns(answers)
        rows = slice(done, done := done + len(next(iter(own.values()))))
        beside = (pa.array(texts[rows], pa.string()) for texts in carried.values())
        yield pa.table(dict(zip(apart_from([*own], [*carried]), beside, strict=True)) | own)


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join tables, as a file of many small row groups is large and slow to read."""
    waiting, size = list[pa.Table](), 0
    for table in tables:
        if size >= _GROUP_BYTES:
            yield pa.concat_tables(waiting, promote_options="permissive")
            waiting, size = [], 0
        waiting.append(table)
        size += table.nbytes
    yield pa.concat_tables(waiting, promote_options="permissive")

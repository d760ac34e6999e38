"""The former home of `read_table`."""

from trainer.data.table.reading import read_table

__all__ = ["read_table"]

"""A file that is being read as a table, and the limits that hold for every format."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainer.data.cache import IN_MEMORY_BYTES
from trainer.data.formats.text_files import check_bytes
from trainer.data.memory import check_memory
from trainer.data.saved import CURRENT_RULES, FileRules
from trainer.data.spelling import name_key
from trainer.errors import InputError, refuse
from trainer.schema.data.reading import ReadingSpec

MAX_BYTES = 2**30
MAX_ROW_BYTES = 2**26
MAX_ROWS = 100_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 2**29

# What reading and preparing a table takes at its peak, as `benchmarks/large_table.py` shows.
_MEMORY_PER_BYTE = 2
_MEMORY_PER_CELL = 12
_MEMORY_PER_ROW = 100
_INPUTS_PER_CELL = 32
"""In bytes, until they are so many that they go to the cache."""


@dataclass(frozen=True)
class TableFile:
    """One file of a table, with the settings for reading it."""

    path: Path
    key: str
    """The config key that names the file."""
    expected: Collection[str]
    """Column names, which help to find the header."""
    options: ReadingSpec
    notices: list[str]
    rules: FileRules = CURRENT_RULES
    verbatim: bool = False
    """Whether cells keep the spaces around them, and a list's numbers stay numbers."""
    keeps_empty_rows: bool = False
    """Each row in memory gets an answer, even if all its values are missing."""

    @cached_property
    def expected_keys(self) -> set[str]:
        return set(map(name_key, self.expected))

    def keeps_whole(self, name: str, keys: Collection[str]) -> bool:
        """Whether an object with these keys is one cell of JSON, and not a column for each key.

        It is where text is wanted, as for the options of a question, unless it holds messages.
        """
        if not self.verbatim or name_key(name) not in self.expected_keys:
            return False
        is_message = {"role", "from"} & {*keys} and {"content", "value"} & {*keys}
        has_named_part = any(f"{name}.{key}" in each for key in keys for each in self.expected)
        return not (is_message or "messages" in keys or has_named_part)

    def refuse(self, reason: str) -> InputError:
        """Make an error about the file. `reason` follows its name."""
        return refuse(self.key, f"{self.path} {reason}")

    def refuse_long_row(self, place: str) -> InputError:
        return refuse(place, f"A row holds more than {MAX_ROW_BYTES:,} bytes, the limit for one.")

    def check_lines(self, text: bytes) -> None:
        start = 0
        while start + MAX_ROW_BYTES < len(text):
            end = text.rfind(b"\n", start, start + MAX_ROW_BYTES + 1)
            if end < 0:
                line = text.count(b"\n", 0, start) + 1
                raise self.refuse_long_row(f"{self.path}, line {line}")
            start = end + 1

    def check_size(self, rows: int = 0, columns: int = 0, size: int = 0) -> None:
        """Refuses a table that passes a limit or will not fit in memory. `size` is its text's."""
        if columns > MAX_COLUMNS:
            raise self.refuse(f"has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
        if rows > MAX_ROWS:
            raise self.refuse(f"has more than {MAX_ROWS:,} rows, the limit for a table.")
        if rows * columns > MAX_CELLS:
            raise self.refuse(f"has more than {MAX_CELLS:,} cells, the limit for a table.")
        self.check_bytes(size)
        per_row = _MEMORY_PER_ROW + _MEMORY_PER_CELL * columns
        inputs = min(_INPUTS_PER_CELL * rows * columns, IN_MEMORY_BYTES)
        self.check_memory(_MEMORY_PER_BYTE * size + per_row * rows + inputs)

    def check_bytes(self, size: int) -> None:
        check_bytes(size, MAX_BYTES, "a table", self.path, self.key)

    def check_memory(self, needed: int) -> None:
        check_memory(needed, self.path, self.key)

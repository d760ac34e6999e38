"""The conversations of one table, or of the several of a mix."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Column, Indices, Table, TablePart
from trainer.data.examples import Examples
from trainer.data.formats.chat_table import ChatLayout
from trainer.data.formats.conversations import ASSISTANT, USER, ChatPrompt, Conversation, Malformed
from trainer.data.parsing.dates import CellReader
from trainer.errors import InputError, Problems, refuse
from trainer.schema.data import ChatSpec

_MOST_NAMED = 5


class ChatExamples(Examples):
    """A conversation, or the two of a pair, in each row. Rows are parsed as they are asked for."""

    def __init__(self, layouts: Sequence[ChatLayout], spec: ChatSpec, sides: int) -> None:
        """With one side, a pair stands for its chosen answer."""
        self.layouts, self.sides, self._spec = layouts, sides, spec
        self.path = layouts[0].table.path
        self._starts = np.cumsum([0, *(len(layout.table) for layout in layouts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def origins(self) -> Indices:
        return np.concatenate([layout.table.lines for layout in self.layouts])

    @property
    def bytes_each(self) -> int:
        """The mean size of a row's text."""
        return sum(c.cells.nbytes for layout in self.layouts for c in layout.used) // len(self)

    def parts_of(self, rows: Indices) -> Indices:
        """Which table each row is in."""
        return np.searchsorted(self._starts, rows, side="right") - 1

    def place(self, row: int) -> str:
        layout, own = self._find(row)
        return layout.table.any_column.row_place(own)

    def conversations(self, row: int) -> list[Conversation]:
        layout, own = self._find(row)
        return layout.conversations(own)[: self.sides]

    def prompt(self, row: int, answered: bool) -> ChatPrompt:
        """The row's prompt: up to its last answer if it is `answered`, or if that ends it."""
        whole = self.conversations(row)[0]
        last = whole.answers[-1] if answered else len(whole.messages) - 1
        if last < 0 or whole.messages[last]["role"] != ASSISTANT:
            return ChatPrompt(whole, None, self.place(row))
        return ChatPrompt(
            whole.until(last), whole.messages[last]["content"] or None, self.place(row)
        )

    @contextmanager
    def blaming(self, row: int, problems: Problems) -> Iterator[None]:
        """Add a row's fault to `problems`, and raise them once there are enough to show."""
        with problems.collect():
            try:
                yield
            except Malformed as error:
                raise refuse(self.place(row), str(error)) from None
        found = problems.found
        if len(found) >= _MOST_NAMED or (found and found[-1].subject.startswith("data.")):
            raise InputError(*found)

    def has_column(self, name: str) -> bool:
        return all(layout.table.find(name) for layout in self.layouts)

    def column(self, name: str, key: str) -> tuple[Column, CellReader]:
        each = [layout.table.find(name) or layout.table.named(name, key) for layout in self.layouts]
        cells = pc.utf8_trim_whitespace(pa.concat_arrays([column.cells for column in each]))
        parts = tuple(
            replace(part, first_row=start + part.first_row)
            for start, column in zip(self._starts.tolist(), each, strict=False)
            for part in column.parts or (TablePart(0, column.path, column.unit),)
        )
        column = replace(each[0], cells=cells, lines=self.origins, parts=parts, ticks=None)
        table = Table(self.path, {column.name: column}, column.lines)
        return column, CellReader(
            table, self._spec.decimal, self._spec.date_order, self._spec.time_zone
        )

    def _find(self, row: int) -> tuple[ChatLayout, int]:
        part = int(self._starts.searchsorted(row, side="right")) - 1
        return self.layouts[part], row - int(self._starts[part])


def prompt_keys(conversation: Conversation) -> tuple[int, int]:
    """Hash the first prompt, and all the prompts together. Case and spacing do not count."""
    digest, opening, asked = hashlib.blake2b(digest_size=7), None, False
    for each in conversation.messages:
        if each["role"] != ASSISTANT:
            digest.update(f"{' '.join(each['content'].casefold().split())}\n".encode())
            asked = asked or each["role"] == USER
        elif asked and opening is None:
            opening = digest.digest()
    return int.from_bytes(opening or digest.digest()), int.from_bytes(digest.digest())

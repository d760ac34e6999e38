"""Learnt vectors for the ids in a table's `embedding` columns."""

from collections.abc import Hashable
from itertools import accumulate

import torch
from torch import Tensor, nn

from trainer.signature import Inputs, TableInputs


def id_columns(inputs: Inputs) -> dict[int, int]:
    """Map the place of each `embedding` column among the inputs to its number of rows."""
    blocks = inputs.blocks if isinstance(inputs, TableInputs) else ()
    starts = accumulate((block.width for block in blocks), initial=0)
    pairs = zip(starts, blocks, strict=False)
    return {start: block.rows for start, block in pairs if block.kind == "embedding"}


class Embeddings(nn.Module):
    """Looks up all `embedding` columns of a batch in one table: `[examples, columns, width]`.

    An id's vector is that of its column's unknown id, plus its own row, which starts at zero. So an
    id that has not been trained acts as an unknown one. In training a share `dropout` of the ids is
    read as unknown, from which the model learns what to answer for those.
    """

    places: Tensor
    sizes: Tensor
    offsets: Tensor

    def __init__(self, table: TableInputs, width: int, dropout: float) -> None:
        super().__init__()
        columns = id_columns(table)
        *offsets, rows = accumulate(columns.values(), initial=0)
        self.register_buffer("places", torch.tensor([*columns]), persistent=False)
        self.register_buffer("sizes", torch.tensor([*columns.values()]), persistent=False)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)
        self.unknown = nn.Parameter(torch.zeros(len(columns), width))
        self.table = nn.Embedding.from_pretrained(
            torch.zeros(rows, width), freeze=False, sparse=True
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        """`inputs` has all of the table's columns."""
        rows = inputs.index_select(1, self.places)
        if not self.training:  # an exported graph may be given any number
            rows = rows * ((rows > 0) & (rows.long() < self.sizes))
        known = self.dropout(rows).sign().unsqueeze(2)
        return torch.addcmul(self.unknown, self.table(rows.long() + self.offsets), known)


class EmbeddedInputs(Embeddings):
    """Gives a table's other inputs as they are, and after them the vectors of its ids."""

    others: Tensor

    def __init__(self, table: TableInputs, width: int, dropout: float) -> None:
        super().__init__(table, width, dropout)
        columns = id_columns(table)
        others = [place for place in range(table.shape[0]) if place not in columns]
        self.register_buffer("others", torch.tensor(others, dtype=torch.int64), persistent=False)
        self.width = len(others) + len(columns) * width

    def forward(self, inputs: Tensor) -> Tensor:
        vectors = super().forward(inputs).flatten(1)
        if not len(self.others):
            return vectors
        return torch.cat([inputs.index_select(1, self.others), vectors], dim=1)


def embedded_names(inputs: Inputs, names: list[Hashable], width: int) -> list[Hashable]:
    """Name the outputs of `EmbeddedInputs`, given a name for each input."""
    columns = id_columns(inputs)
    others = [name for place, name in enumerate(names) if place not in columns]
    return others + [(names[place], at) for place in columns for at in range(width)]

"""Sorts a table's inputs by what the network and the trees do with them."""

from itertools import accumulate
from typing import Literal

from trainer.errors import refuse
from trainer.signature import ArrayInputs, Block, Signature, TableInputs

Kind = Literal["plain", "number", "words", "embedding", "image"]

MOST_EMBEDDED = 100
"""Numbers. More are fed without waves, which would make the first layer four times as large."""


def table_of(signature: Signature) -> TableInputs:
    """The inputs as a table. Refuses data that is none."""
    match signature.inputs:
        case TableInputs() as table:
            return table
        case ArrayInputs(shape=(width,), dtype="float32"):
            return TableInputs((Block("number", width),))
    raise refuse(
        "model.type",
        "tabular needs a table, or arrays with one row of floats for each example. "
        "Leave model.type out to get the model that suits this data.",
    )


def spans_of(table: TableInputs) -> list[tuple[Block, range]]:
    """Each block with the places of its inputs."""
    ends = accumulate(block.width for block in table.blocks)
    pairs = zip(table.blocks, ends, strict=True)
    return [(block, range(end - block.width, end)) for block, end in pairs]


def places_of(kind: Kind, table: TableInputs) -> list[int]:
    """The places of the inputs of one kind."""
    return [at for block, span in spans_of(table) if _kind_of(block) == kind for at in span]


def _kind_of(block: Block) -> Kind:
    if block.kind == "words" or block.kind == "embedding" or block.kind == "image":
        return block.kind
    # A long vector's numbers mean little one by one.
    return "number" if block.kind == "number" and block.width <= MOST_EMBEDDED else "plain"

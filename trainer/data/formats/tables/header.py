"""Tells a header from a first row of data, so that an example never names the columns."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest

from trainer.data.cells import MISSING
from trainer.data.formats.tables.table_file import TableFile
from trainer.data.spelling import name_key
from trainer.errors import refuse
from trainer.wording import listing

_FIGURE = re.compile(r"[-+\N{MINUS SIGN}$€£]?\.?\d[-+\d.,:/ TZeE%]*")


def has_header(
    first: Sequence[str], body: Sequence[Sequence[str]], file: TableFile, place: str
) -> bool:
    """Whether the row `first`, at `place` in the file, names the columns."""
    if file.options.header is False:
        # A later file may carry the names that the run gave.
        return all(re.fullmatch(r"column_\d+", cell) for cell in first)
    if file.options.header == "auto" and not _may_be_header(first, body, file.expected_keys):
        raise refuse(
            f"{file.path}, {place}",
            f"This looks like data, and not like the columns' names: {listing(first, most=6)}\n"
            "If the table has no header, set data.header=false: its columns are then column_1, "
            "column_2 and so on. If these are the names, set data.header=true.",
        )
    return True


def _may_be_header(first: Sequence[str], body: Sequence[Sequence[str]], keys: set[str]) -> bool:
    """Whether a row can be the names. Not if a cell is like those below, and none is a name."""
    if _counts_up(first) or (len(keys) > 1 and keys <= set(map(name_key, first))):
        return True
    like_data = False
    rows = (row for row in body if row != first)
    for top, below in zip(first, zip_longest(*rows, fillvalue=""), strict=False):
        cells = [cell for cell in below if cell not in MISSING]
        if top in MISSING or not cells:
            continue
        if _mostly(_FIGURE.fullmatch, cells):
            if not _FIGURE.fullmatch(top):
                return True
            like_data = True
        elif top in cells:
            like_data = True
        elif top.isidentifier() if _mostly(_is_phrase, cells) else name_key(top) in keys:
            return True
    return not like_data


def _counts_up(row: Sequence[str]) -> bool:
    """Whether the numbers rise evenly, as years do, and pandas' unnamed columns."""
    numbers = [int(cell) for cell in row if re.fullmatch(r"[0-9]{1,9}", cell)]
    figures = sum(bool(_FIGURE.fullmatch(cell)) for cell in row)
    steps = {after - before for before, after in pairwise(numbers)}
    return figures == len(numbers) > 2 and len(steps) == 1 and min(steps) > 0


def _is_phrase(cell: str) -> bool:
    return cell.count(" ") >= 2


def _mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return sum(bool(test(cell)) for cell in cells) >= 0.9 * len(cells)

"""Tells whether the quotes in a delimited file enclose cells, or are part of the text."""

import io
import re
from collections.abc import Iterator

from trainer.data.formats.tables.layout import DelimitedLayout
from trainer.data.formats.tables.table_file import TableFile
from trainer.data.formats.text_files import refuse_at
from trainer.errors import refuse

QUOTED = rb'"(?:[^"]++|"")*+"'
_QUOTED_LINE = rb'"(?:[^"\n]++|"")*+"'


def settle_quotes(
    data: bytes, start: int, layout: DelimitedLayout, file: TableFile
) -> tuple[bytes, bool]:
    """The text to parse from offset `start`, and whether its quotes enclose cells.

    Arrow takes a quote after a space as text, and lets an open one swallow the rows below.
    """
    if file.options.quotes is False or data.find(b'"', start) < 0:
        return data, False
    ends = re.escape(layout.separator).encode() + rb"\n"
    first_odd = _sound_until(data, start, _QUOTED_LINE, ends)
    if first_odd == len(data):
        return data, True
    undecided = file.options.quotes == "auto" and layout.width > 1
    # TSV is often written without quoting, and no text holds just the tabs to pass for rows.
    if undecided and layout.separator == "\t" and _is_unquoted(data, start, layout):
        return data, False
    if _sound_until(data, first_odd, QUOTED, ends) < len(data):
        padded = rb"(?<=[%b]) *+(%b) *+(?=[%b])" % (ends, QUOTED, ends)
        data = data[: start - 1] + re.sub(padded, rb"\1", data[start - 1 :])
        if (fault := _sound_until(data, start, QUOTED, ends)) < len(data):
            reason = (
                "A cell opens with a quote, and does not end with one. Put the whole cell in "
                'quotes, and write a quote inside it as "". If the file quotes no cell, set '
                "data.quotes=false."
            )
            raise refuse_at(file.path, data, fault, reason)
    if undecided:
        _refuse_swallowed_rows(data, start, ends, layout, file)
    return data, True


def _sound_until(data: bytes, start: int, quoted: bytes, ends: bytes) -> int:
    """The offset of the first cell that is neither plain nor `quoted`."""
    cells = re.compile(rb'(?:(?:%b|(?! *")[^%b]*+)[%b])*+' % (quoted, ends, ends))
    return sound.end() if (sound := cells.match(data, start)) else start


def _is_unquoted(data: bytes, start: int, layout: DelimitedLayout) -> bool:
    """Whether each line is a row, in a file that does not quote its cells as a habit."""
    lines = io.BytesIO(data)
    lines.seek(start)
    habit = 2 * len(re.findall(rb'"[\t\n]', data[: 2**16])) > data.count(b"\n", 0, 2**16)
    return not habit and all(_is_row(line, layout) for line in lines if line != b"\n")


def _is_row(line: bytes, layout: DelimitedLayout) -> bool:
    return line.count(layout.separator.encode()) == layout.width - 1


def _refuse_swallowed_rows(
    data: bytes, start: int, ends: bytes, layout: DelimitedLayout, file: TableFile
) -> None:
    """Refuse a file in which every cell of several lines looks like whole rows."""
    first = None
    for opening, closing in _cells_of_several_lines(data, start, ends):
        lines = data[data.rfind(b"\n", 0, opening) + 1 : data.index(b"\n", closing)].split(b"\n")
        if not all(_is_row(line, layout) for line in lines if line):
            return
        first = first or (opening, len(lines))
    if first:
        line = data.count(b"\n", 0, first[0]) + 1
        raise refuse(
            f"{file.path}, lines {line} to {line + first[1] - 1}",
            "Quotes make one cell of these lines, though each line has the cells of a row. If "
            "each is a row, set data.quotes=false. If they are one cell, set data.quotes=true.",
        )


def _cells_of_several_lines(data: bytes, start: int, ends: bytes) -> Iterator[tuple[int, int]]:
    cell = re.compile(QUOTED)
    while found := cell.match(data, _sound_until(data, start, _QUOTED_LINE, ends)):
        yield found.span()
        start = found.end() + 1

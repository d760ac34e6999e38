"""Which columns the result relies on."""

from collections.abc import Mapping
from typing import Any

from trainer.report.markup import Html, bar, long_table, note, section, tag
from trainer.report.values import as_number, number, shortened
from trainer.wording import counted, printable

_TITLE = "Importance of each column"
_OPEN_ROWS, _MOST_ROWS = 12, 500
_COLUMNS = [("Column", "text"), ("Rise in the loss", "number"), ("", "gauge")]


def importance(found: Mapping[str, Any], split: str) -> Html:
    """Draw a bar for each column, the longest first."""
    rises = {name: as_number(rise) or 0 for name, rise in found["columns"].items()}
    ranked = sorted(rises, key=rises.__getitem__, reverse=True)[:_MOST_ROWS]
    longest = max(rises[ranked[0]], 1e-12)
    rows = [
        [shortened(printable(name), 80), number(rises[name], 3), bar(rises[name] / longest, "c0")]
        for name in ranked
    ]
    remark = (
        f"From {counted(found['repeats'], 'shuffle')} of each column among "
        f"{counted(found['rows'], 'row')} of the {split}. mode=explain measures it more closely."
    )
    return section(
        _TITLE, tag("div.importance", long_table(_COLUMNS, rows, _OPEN_ROWS)), note(remark)
    )

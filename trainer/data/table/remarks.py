"""Keeps a wide table from filling the screen."""

from trainer.data.table.cells import Table
from trainer.errors import Problems

_MOST_MENTIONED = 5


def the_first(remarks: list[str]) -> list[str]:
    if len(remarks) <= 2 * _MOST_MENTIONED:
        return remarks
    return [*remarks[:_MOST_MENTIONED], f"{len(remarks) - _MOST_MENTIONED:,} more such notices."]


def raise_the_first(problems: Problems, table: Table) -> None:
    if (more := len(problems.found) - 4 * _MOST_MENTIONED) > 1:
        del problems.found[-more:]
        problems.add(str(table.path), f"{more:,} more columns cannot be used as they are.")
    problems.raise_if_any()
